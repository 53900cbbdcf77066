// Rounds a network's weights to float16 and lays them out tile by tile, padded with zeros: once as the forward matmul
// reads them, and if TRANSPOSED once more as the input gradient does. Biases follow, in float32.
//
// A workgroup is one subgroup and packs one tile. vulkan.py says where each goes.
#include "matrices.slang"

half* packed_tile(uint tile) { return (half*)packed_at(tile * (TILE * TILE / 2)); }

void run(uint group, uint thread) {
    if (!prepare_matrices(thread)) return;
    uint transposed = 0;
#for layer in LAYERS
    if (group - {{ layer.first_tile }} < {{ layer.in_tiles * layer.out_tiles }}) {
        let out_tile = (group - {{ layer.first_tile }}) / {{ layer.in_tiles }};
        let in_tile = (group - {{ layer.first_tile }}) % {{ layer.in_tiles }};
        transposed = {{ layer.first_transposed }} + in_tile * {{ layer.out_tiles }} + out_tile;
        for (uint unit = thread; unit < TILE * TILE_UNITS; unit += THREADS) {
            let output = out_tile * TILE + unit / TILE_UNITS;
            let input = in_tile * TILE + unit % TILE_UNITS * 8;
            stage[unit] = uint4(0);
            if (output < {{ layer.outputs }} && input < {{ layer.inputs }}) {
                let index = output * {{ layer.inputs }} + input;
                stage[unit] = weight{{ loop.index0 }}_load_halves(index, {{ layer.inputs }} - input);
            }
        }
#if layer.first_bias is not none
        for (uint lane = thread; in_tile == 0 && lane < TILE; lane += THREADS) {
            let output = out_tile * TILE + lane;
            var bias = 0.0;
            if (output < {{ layer.outputs }}) bias = bias{{ loop.index0 }}_load(output);
            packed_store({{ layer.first_bias }} + output, bias);
        }
#endif
    }
#endfor
    GroupMemoryBarrierWithGroupSync();
    store_packed(staged_right_transposed(0, TILE_UNITS), packed_tile(group));
#if TRANSPOSED
    store_packed(staged_right(0, TILE_UNITS), packed_tile(transposed));
#endif
}
