// For a kernel that `launch_within_limits` runs: the operands that have no binding of their own, and slices of a grid.
#from "access.wgsl" import accessors

#for guest, host in GUESTS | default(())
{{ accessors(guest, none, false, host) }}
#endfor

// A workgroup's index in the whole launch, from that in its dispatch.
fn in_launch(group: u32) -> u32 {
    return group{{ " + params.first_group" if SLICED is defined }};
}
