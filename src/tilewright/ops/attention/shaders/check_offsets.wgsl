// If any offset of a packed batch is bad, flags the fault and overwrites every result with NaN: no row's sequence is
// known then. One workgroup runs after attention, whose own workgroups each read only a few offsets.
#include "segments.wgsl"

var<workgroup> nan_bits: atomic<u32>;

fn run(group: u32, thread: u32) {
    if thread == 0u {
        atomicStore(&nan_bits, 0u);
    }
    workgroupBarrier();
    for (var segment = thread; segment < params.sequences + 2u; segment += THREADS) {
        if !is_valid(segment) {
            flag_fault();
            atomicStore(&nan_bits, 0x7fc00000u);
        }
    }
    workgroupBarrier();
    let bits = atomicLoad(&nan_bits);
    for (var row = thread; bits != 0u && row < params.rows; row += THREADS) {
        lse_store(row, bits);
        for (var channel = 0u; channel < params.dim; channel++) {
            out_store(row * params.dim + channel, bitcast<f32>(bits));
        }
    }
}
