// The prelude and entry point of every shader. A kernel file defines `fn run(group: u32, thread: u32)`, and sees:
//   each integer or boolean constant, by name; THREADS is the workgroup's size
//   params.<name>       each run-time value
//   <operand>_load ...  the accessors of access.wgsl
//   flag_fault()        if the launch names a fault
// Workgroup memory does not start as zeros. The constant FLOAT16 enables f16, and matrices.wgsl says what MATRIX adds.
#from "access.wgsl" import accessors
#if compiler == "Tint" and variant.traits.subgroups
enable subgroups;
#endif
#set matrix = dict(variant.constants).get("MATRIX")
#set float16 = matrix or dict(variant.constants).get("FLOAT16")
{{ "enable f16;" if float16 }}
#if matrix
{{ "enable subgroups;" if not variant.traits.subgroups }}
{{ "enable subgroup_size_control;" if matrix.asks_for_lanes }}
enable chromium_experimental_subgroup_matrix;
// Tint cannot tell that a value which comes from a subgroup's index is the same in all its lanes.
diagnostic(off, chromium.subgroup_matrix_uniformity);
const LANES = {{ matrix.lanes }}u;
#endif

#for name, value in variant.constants
#if value is boolean
const {{ name }} = {{ value | lower }};
#elif value is integer
const {{ name }} = {{ value }}u;
#endif
#endfor

struct Params {
#for name, type in variant.params
    {{ name }}: {{ type }},
#endfor
}
#if has_uniform
#set slot = variant.bindings | sum("segments") + (1 if variant.fault else 0)
@group(0) @binding({{ slot }}) var<uniform> params: Params;
#else
var<immediate> params: Params;
#endif

#include "floats.wgsl"

#if float16
// naga has no bitcast between them.
fn as_halves(word: u32) -> vec2h {
    return {{ "bitcast<vec2h>(word)" if compiler == "Tint" else "vec2h(unpack2x16float(word))" }};
}

fn as_word(halves: vec2h) -> u32 {
    return {{ "bitcast<u32>(halves)" if compiler == "Tint" else "pack2x16float(vec2f(halves))" }};
}
#endif

#set next = namespace(slot=0)
#for binding in variant.bindings
{{ accessors(binding, next.slot, variant.traits.float_atomics) }}
#set next.slot = next.slot + binding.segments
#endfor

#if variant.fault
@group(0) @binding({{ next.slot }}) var<storage, read_write> fault_flag: atomic<u32>;

fn flag_fault() {
    atomicStore(&fault_flag, {{ variant.fault }}u);
}
#endif

@compute @workgroup_size(THREADS)
#if matrix
{{ "@subgroup_size(LANES)" if matrix.asks_for_lanes }}
fn main(@builtin(workgroup_id) id: vec3u, @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_invocation_id) lane: u32) {
    let thread = subgroup % (THREADS / LANES) * LANES + lane % LANES;
#else
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32) {
    // Knowing its range, a compiler drops loops of one pass.
    let thread = select(min(index, THREADS - 1u), index % THREADS, countOneBits(THREADS) == 1u);
#endif
    // A grid axis is short, so the launch folds the groups over three, with some to spare.
    let group = id.x + params.grid_x * (id.y + params.grid_y * id.z);
    if group < params.groups {
        run(group, thread);
    }
}

