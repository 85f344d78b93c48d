"""Linux machines reached through the system's `ssh`, with nothing installed on them.

`connection` runs shell scripts there; `probe`, `launching` and `jobs` are what the scripts in shell/ do;
`records` turns a probe's report into the model; `rented` is the base class of a cloud that rents VMs.
"""
