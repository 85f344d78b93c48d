from gpufleet.sdk.ssh.host import HostInfo

Report = HostInfo
