"""Says what users have in place of an HDF5 file. A message never quotes a file's contents."""

import os
import re

from h5prefetch.model.layout import Stamp
from h5prefetch.storage.local import read_once

_HEAD_BYTES = 512
_UNPACK = "unpack it, and name the HDF5 files that it holds"
_REWRITE = "and write its arrays to HDF5 with h5py"
_AGAIN = "download or copy it again"

# A pattern for the first bytes, what the file then is, and the remedy. The first match counts.
_FORMATS: list[tuple[bytes, str, str]] = [
    (rb"\Z", "empty (0 bytes)", f"let its writer finish, or {_AGAIN}"),
    (rb"version https://(git-lfs|hawser)", "a Git LFS pointer", "fetch it with `git lfs pull`"),
    (rb"[./]*(git)?/annex/objects/", "a git-annex pointer", "fetch it with `git annex get`"),
    (rb"(.*\n)?outs:\s*- ", "a DVC pointer", "run `dvc pull`, and name the file that it fetches"),
    (
        rb"\x00\x05\x16[\x00\x07]",
        "a macOS `._` file of metadata (AppleDouble)",
        "leave such files out of the list, or delete them",
    ),
    (rb"\0\0\0\x01Bud1", "a macOS .DS_Store file", "leave it out of the list"),
    (
        rb"\x89HDF(\n|\r\r|\r\n\x1a\r)|\xef\xbf\xbdHDF",
        "HDF5 that was altered by being handled as text",
        "copy it again in binary mode",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)",
        "an HTML page, such as a failed download leaves",
        "check the link and whether it needs a login, and download it again",
    ),
    (rb"\s*<(\?xml|Error>)", "XML, such as a server's error message", _AGAIN),
    (rb"\x1f\x8b", "gzip-compressed", "unpack it with `gunzip`, or `tar xf` if it is a .tar.gz"),
    (rb"BZh\d", "bzip2-compressed", "unpack it with `bunzip2`"),
    (rb"\xfd7zXZ\0", "xz-compressed", "unpack it with `unxz`"),
    (rb"\x28\xb5\x2f\xfd", "zstd-compressed", "unpack it with `unzstd`"),
    (rb"\x04\x22\x4d\x18", "lz4-compressed", "unpack it with `unlz4`"),
    (
        rb"PK\x03\x04.{26}[^\0]*?\.npy",
        "a NumPy .npz file (a zip archive)",
        f"load it with np.load, {_REWRITE}",
    ),
    (
        rb"PK\x03\x04.{26}[^\0]*?data\.pkl",
        "a PyTorch file (a zip archive)",
        f"load it with torch.load, {_REWRITE}",
    ),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"CDF[\x01\x02\x05]", "netCDF-3", "convert it to netCDF-4 with `nccopy -k nc4`"),
    (rb"\x0e\x03\x13\x01", "HDF4", "convert it with `h4toh5`"),
    (rb"MATLAB 7\.3", "a MATLAB 7.3 file that has lost its contents", _AGAIN),
    (
        rb"MATLAB \d",
        "a MATLAB file from before version 7.3",
        "save it again with `-v7.3`, or load it with scipy.io.loadmat",
    ),
    (rb"\x93NUMPY", "a NumPy .npy file", f"load it with np.load, {_REWRITE}"),
    (rb"\x80[\x02-\x05]", "a Python pickle", f"load it if you trust it, {_REWRITE}"),
    (rb"PAR1", "a Parquet file", f"load it with pyarrow or pandas, {_REWRITE}"),
    (rb"ARROW1|FEA1", "an Arrow or Feather file", f"load it with pyarrow, {_REWRITE}"),
    (rb'.{4}\0{4}\{"', "a safetensors file", f"load it with safetensors, {_REWRITE}"),
    (rb"SQLite format 3", "an SQLite database", f"query it, {_REWRITE}"),
    (rb"GRIB", "a GRIB file", "convert it to netCDF-4"),
    (rb"SIMPLE  =", "a FITS file", f"load it with astropy, {_REWRITE}"),
    (rb"root\0", "a ROOT file", f"load it with uproot, {_REWRITE}"),
    (rb".{128}DICM", "a DICOM file", f"load it with pydicom, {_REWRITE}"),
    (rb".{344}n[+i]1\0", "a NIfTI file", f"load it with nibabel, {_REWRITE}"),
    (rb"II[*+]\0|MM\0[*+]", "a TIFF image", f"load it with tifffile, {_REWRITE}"),
    (rb"\x89PNG", "a PNG image", "check the path or the glob"),
    (rb"\xff\xd8\xff", "a JPEG image", "check the path or the glob"),
    (rb"\0+\Z", "all zeros at its start, as an unfinished download is", _AGAIN),
    (rb'\s*(\{\s*"|\[\s*[{\["\d])', "JSON text", "check the path, and that its download worked"),
    (rb"[^\0-\x08\x0e-\x1f]+\Z", "plain text, such as CSV", "check the path or the glob"),
]

_FOLDERS = [
    ((b".zarray", b".zgroup", b"zarr.json"), "a Zarr store", "zarr"),
    ((b"data.mdb",), "an LMDB database", "lmdb"),
    ((b"dataset_info.json", b"dataset_dict.json"), "a saved data set", "the library that made it"),
]


def of_file(file: Stamp) -> str:
    """What the file is, and the remedy. Empty if its first bytes do not say."""
    try:
        head = read_once(file, [(0, _HEAD_BYTES)])[0]
    except (OSError, KeyError):
        return ""
    for pattern, kind, remedy in _FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return f"it is {kind}; {remedy}"
    return ""


def of_folder(path: bytes) -> str:
    for marks, kind, library in _FOLDERS:
        if any(os.path.lexists(os.path.join(path, mark)) for mark in marks):
            return f"it is {kind}: open it with {library}, {_REWRITE}"
    example = os.fsdecode(os.path.join(path, b"*.h5"))
    return f"name a file, or a glob of files such as {example!r}"
