// The prelude and entry point of every shader. A kernel file defines `void run(uint group, uint thread)`, and sees:
//   each integer or boolean constant, by name; THREADS is the workgroup's size
//   params.<name>       each run-time value
//   <operand>_load ...  the accessors of access.slang
// Workgroup memory does not start as zeros.
#from "access.slang" import accessors

#for name, value in variant.constants
#if value is boolean
static const bool {{ name }} = {{ value | lower }};
#elif value is integer
static const uint {{ name }} = {{ value }}u;
#endif
#endfor
static const uint LANES = {{ variant.traits.lanes }}u;

struct Params {
#for name, type in variant.params
    {{ type }} {{ name }};
#endfor
}
{{ "static Params" if is_pushed else "ConstantBuffer<Params>" }} params;

#include "floats.slang"

#for binding in variant.bindings
{{ accessors(binding, variant.traits.float_atomics) }}
#endfor

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_GroupID, uint thread: SV_GroupIndex{{ ", uniform Params pushed" if is_pushed }}) {
#if is_pushed
    params = pushed;
#endif
    // Vulkan otherwise leaves the rounding to float16 open, and lets a driver assume that no value is NaN or infinite.
    spirv_asm {
        OpExtension "SPV_KHR_float_controls";
        OpCapability RoundingModeRTE;
        OpCapability SignedZeroInfNanPreserve;
        OpExecutionMode __entryPoint RoundingModeRTE 16;
        OpExecutionMode __entryPoint SignedZeroInfNanPreserve 16;
        OpExecutionMode __entryPoint SignedZeroInfNanPreserve 32;
    };
    // A grid axis is short, so the launch folds the groups over three, with some to spare.
    let group = id.x + params.grid_x * (id.y + params.grid_y * id.z);
    if (group < params.groups) {
        run(group, thread);
    }
}

