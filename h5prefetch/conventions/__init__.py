"""What stored values mean in netCDF, AnnData, NWB, MATLAB and pandas files. It opens none."""
