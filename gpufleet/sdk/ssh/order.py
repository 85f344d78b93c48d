from gpufleet.sdk.ssh.jobs import JobSpec

Order = JobSpec
