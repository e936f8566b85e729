"""NWB with pynwb as the reference, and MATLAB's stand-ins."""

import datetime

import h5py
import numpy as np
import pynwb
import pytest
from conventional import SPIKES, session

from h5prefetch import Dataset, Field


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nwb")
    return [session(folder / f"{n}.nwb", 0.5 + n) for n in range(2)]


@pytest.mark.parametrize("name", ["plain", "even"])
def test_a_series_comes_in_its_units(daemon, sessions, same, name):
    expected = []
    for path in sessions:
        with pynwb.NWBHDF5IO(path) as file:
            expected.append(file.read().acquisition[name].get_data_in_units())
    path = f"acquisition/{name}/data"
    same(Dataset(sessions, Field(path, unpack=True))[:], np.concatenate(expected).astype("f4"))
    with pytest.raises(ValueError, match="unpack=True to translate"):
        Dataset(sessions, path)


def test_a_factor_for_each_channel_is_refused(daemon, sessions):
    with pytest.raises(ValueError, match="another factor for each channel"):
        Dataset(sessions, Field("acquisition/uneven/data", unpack=True))


def test_timestamps_are_the_coordinate_of_time(daemon, sessions):
    options = {"axis": "time", "span": slice(0.1, None), "window": [0, 1], "continuous": True}
    data = Dataset(sessions[0], Field("acquisition/plain/data", select=0, **options))
    assert data[:].tolist() == [[2, 4], [4, 6], [8, 10]]


def recording(path, rate=100.0, electrodes=(0, 1, 2), location="CA1", stamped=False):
    """Each channel holds the id of its electrode."""
    file = pynwb.NWBFile("a", "b", datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    group = file.create_electrode_group("g", "g", "here", file.create_device("probe"))
    for number in range(4):
        file.add_electrode(id=10 + number, group=group, location=location)
    region = file.create_electrode_table_region(list(electrodes), "used")
    data = np.tile(np.add(electrodes, 10), (10, 1))
    pace = {"timestamps": np.arange(10) / rate} if stamped else {"rate": rate}
    file.add_acquisition(
        pynwb.ecephys.ElectricalSeries(name="raw", data=data, electrodes=region, **pace)
    )
    with pynwb.NWBHDF5IO(path, "w") as out:
        out.write(file)
    return path


def test_series_are_matched_by_their_electrodes_and_share_a_rate(daemon, tmp_path):
    def beside(other, **options):
        return Dataset([first, other], Field("acquisition/raw/data", **options))

    first = recording(tmp_path / "first.nwb")
    turned = recording(tmp_path / "turned.nwb", 100.01, (2, 0, 1))
    assert (beside(turned, window=[0, 1])[:] == [10, 11, 12]).all()
    others = recording(tmp_path / "others.nwb", 250.0, (3, 2, 1))
    with pytest.raises(ValueError, match=r"'electrode' .* gives 10, 11, 12, but .* 13, 12, 11"):
        beside(others)
    shared = {"electrode": [11, 12]}
    assert (beside(others, select=shared)[:] == [11, 12]).all()
    for options in {"window": [0, 1]}, {"axis": None}:
        with pytest.raises(ValueError, match=r"rates differ.* 100 rows .* 250.*by_position"):
            beside(others, select=shared, **options)
    assert len(beside(others, window=[0, 1], by_position=True)) == 18
    with pytest.raises(ValueError, match=r"rates differ.* 100 rows .* 50,"):
        beside(recording(tmp_path / "stamped.nwb", 50.0, stamped=True), window=[0, 1])
    with pytest.raises(ValueError, match=r"location' is 'CA1'.* but 'V1'"):
        beside(recording(tmp_path / "elsewhere.nwb", location="V1"))


def test_an_index_holds_row_ends(daemon, sessions):
    spikes = Field("units/spike_times", offsets="units/spike_times_index")
    bursts = Field("units/bursts", offsets="units/bursts_index_index")
    ids, *found = Dataset(sessions, ("units/id", spikes, bursts))[:]
    assert ids.tolist() == [0, 1, 2, 3] * 2
    nested = [[*each, 5, 7] for each in SPIKES]
    assert [[row.tolist() for row in rows] for rows in found] == [SPIKES * 2, nested * 2]


def test_matlabs_stand_ins_never_pass_for_data(daemon, tmp_path):
    for n, values in enumerate([[[1.5, 2.5]], np.uint64([0, 1]), [[3.5]]]):
        with h5py.File(tmp_path / f"{n}.mat", "w") as file:
            file["onsets"], file["when"] = values, np.uint32([[0xDD000000, 2, 1, 1, 1, 1]])
            file["onsets"].attrs.update(
                MATLAB_class=b"double", **{"MATLAB_empty": 1} if n == 1 else {}
            )
            file["when"].attrs.update(MATLAB_class=b"datetime", MATLAB_object_decode=3)
    files = tmp_path / "*.mat"
    assert Dataset(files, Field("onsets", axis=1))[:].tolist() == [[1.5], [2.5], [3.5]]
    whole = Dataset(files, Field("onsets", axis=None, ragged=True, dtype="f4"))[:]
    assert [each.tolist() for each in whole] == [[[1.5, 2.5]], [[]], [[3.5]]]
    with pytest.raises(ValueError, match="the handle of a MATLAB datetime"):
        Dataset(files, "when")
