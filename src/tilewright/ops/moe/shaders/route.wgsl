// `moe_route`. A workgroup owns a token.
#include "math.wgsl"
#include "routing.wgsl"

fn run(group: u32, thread: u32) {
    route(group, thread, true);
}
