from gpufleet.sdk.ssh import jobs

persist, see_started, start_job = jobs.retry, jobs.upload_and_wait, jobs.start_job
