from gpufleet.sdk.ssh import is_host_name as is_host_name
from gpufleet.sdk.ssh import is_user_name as is_user_name
