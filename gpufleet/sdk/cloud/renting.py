from gpufleet.sdk.cloud import split_name as split_name  # ALIAS
