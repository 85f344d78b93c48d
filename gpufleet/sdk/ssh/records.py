from gpufleet.sdk.ssh import rows

jobs_of, readings_of = rows._holders, rows.readings_of
