spillfs(1)

# NAME

spillfs - a filesystem that spills buffers between GPU memory, RAM and disk

# SYNOPSIS

*spillfs* _COMMAND_ [_ARGUMENT_...]

*spillfs* *--help* | *--version*

# DESCRIPTION

*spillfs* mounts and watches a spill filesystem, runs out-of-core operators on its
buffers, and dumps tasks for replay. Every command takes *--help*, and every
report *--json*.

A _SIZE_ is bytes, a binary multiple such as *512M*, *512MiB*, *1.5G* or *2gb*, or
for a quota a share of the tier's total, such as *20%*. A _DURATION_ is written
as *250ms*, *1.5s*, *2m* or *1h*.

# FILESYSTEM COMMANDS

*mount* [_OPTION_...] _STATE_DIR_ _MOUNTPOINT_
	Returns once the mount serves. See *spillfs-mount*(8).

*umount* [*--discard*] _MOUNTPOINT_
	Returns once everything is on disk, the RAM is given back and the daemon is
	gone. If the data does not fit on disk, it fails and the mount stays.
	*--discard* deletes every file instead.

*status* _MOUNTPOINT_
	Tiers, spill and unspill rates, waiters, tenants, pins and the largest
	buffers.

*top* [*--interval* _DURATION_] [*--count* _N_] _MOUNTPOINT_
	The same, live; *q* quits. The solid part of a bar is pinned. With *--count*,
	or when the output is not a terminal, frames are printed one after another.

*ls* [_PATH_...]
	A line for each buffer at or under each _PATH_: tier, size, bytes in each
	tier, compression ratio and pins.

*move* *--to* device|host|disk _PATH_...
	Moves buffers or trees, and returns when they are there.

*check* _STATE_DIR_
	Verifies the catalog and the checksums of an unmounted state directory, and
	names the damaged files.

*doctor* [_DIR_]
	Which fast paths this user has on this machine, and how to get each missing
	one. _DIR_ is where the disk tier would be.

# ENVIRONMENT

*SPILLFS_MOUNT*
	The mount, for a command that is not given one.

# EXIT STATUS

0 when done, 1 on failure, 2 for wrong usage. An error is one line on standard
error. *lore run* passes on its command's status.

# SEE ALSO

*spillfs*(7), *spillfs-mount*(8), and the pages in _share/doc/spillfs_
