from gpufleet.sdk.ssh.keys import Login as Login
