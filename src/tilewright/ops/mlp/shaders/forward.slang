// y = MLP(x), every layer in one launch.
//
// A subgroup carries ROW_TILES tiles of rows from input to output alone, so nothing waits at a workgroup barrier. For
// a layer it takes all its inputs into registers, and then overwrites them in workgroup memory, an output tile at a
// time. Each weight tile is read once for all those rows, from the cache.
#from "tiles.slang" import over, tile_accessors with context
#include "network.slang"
{{ tile_accessors(y) }}

static const uint ROWS = ROW_TILES * TILE;

void run(uint group, uint thread) {
    if (!prepare_matrices(thread)) return;
    let first = (group * (THREADS / LANES) + subgroup_index()) * ROWS;
    let own = subgroup_index() * ROWS * STRIDE;

#set units = LAYERS[0].in_tiles * TRAITS.tile // 8
#set turns = -(-ROW_TILES * TRAITS.tile * units // TRAITS.lanes)
    uint4 fetched[{{ turns }}];
    {{ over("turn", turns) }} {
        let unit = turn * LANES + WaveGetLaneIndex();
        fetched[turn] = input_unit(first + unit / {{ units }}, unit % {{ units }});
    }
    {{ over("turn", turns) }} {
        let unit = turn * LANES + WaveGetLaneIndex();
        if (unit < ROWS * {{ units }}) stage[own + unit / {{ units }} * STRIDE + unit % {{ units }}] = fetched[turn];
    }

#for layer in LAYERS
#set index = loop.index0
    {
        GroupMemoryBarrierWithWaveSync();
        Left inputs[ROW_TILES][{{ layer.in_tiles }}];
        {{ over("i", ROW_TILES) }} {{ over("k", layer.in_tiles) }} {
            inputs[i][k] = staged_left(own + i * TILE * STRIDE + k * TILE_UNITS, STRIDE);
        }
        GroupMemoryBarrierWithWaveSync();
        {{ over("j", layer.out_tiles) }} {
            Sums sums[ROW_TILES];
            let start = bias{{ index }}(j);
            {{ over("i", ROW_TILES) }} sums[i] = start;
            {{ over("k", layer.in_tiles) }} {
                let weight = weight{{ index }}(j, k);
                {{ over("i", ROW_TILES) }} multiply_add(sums[i], inputs[i][k], weight);
            }
            {{ over("i", ROW_TILES) }} {
                let result = activated{{ index }}(sums[i], j);
#if loop.last
                y_store_tile(result, first + i * TILE, j * TILE, params.rows, {{ layer.outputs }});
#else
                stage_sums(result, own + i * TILE * STRIDE + j * TILE_UNITS, STRIDE);
#endif
            }
        }
    }
#endfor
}
