// The gradients of a network, in one launch, from recomputed activations. For each layer, last first:
//   dweight += deltaᵀ × inputs      dbias += deltaᵀ × ones      delta = (delta × weight) * slope
//
// A workgroup takes blocks of ROW_TILES tiles of rows in turn. It keeps a block's inputs to every layer side by side
// in workgroup memory, in SLOTS, and each delta overwrites the activations that it belongs to. Its subgroups split
// each matmul between them. So each owns a part of every weight gradient, keeps it in registers through all the
// blocks, and adds it to memory once. The next block is prefetched meanwhile.
//
// Rows past the last have a delta of 0, and add nothing.
#from "tiles.slang" import elementwise, matmul, over, tile_accessors with context
#from "subgroup_tiling.slang" import column_of, each_tile, if_active, row_of, zeros with context
#from "ops/activation/shaders/formulas.slang" import SLOPES
#include "network.slang"
#set last = LAYERS | length - 1
#set final = LAYERS[last]
#set tile_units = TRAITS.tile // 8

static const uint ROWS = ROW_TILES * TILE;
static float scale;
static float inverse_scale;

{{ tile_accessors(grad_out) }}
{{ tile_accessors(dx) if dx }}
{{ elementwise("with_scale", "a * scale") }}
{{ elementwise("without_scale", "a * inverse_scale") }}
#for layer in LAYERS
{{ elementwise("through%d" % loop.index0, "b * " ~ SLOPES[layer.activation], ("a", "b")) }}
{{ tile_accessors(OPERANDS["dweight%d" % loop.index0]) }}
{{ tile_accessors(OPERANDS["dbias%d" % loop.index0]) if layer.first_bias is not none }}
#endfor

[ForceInline] uint in_slot(uint slot, uint row_tile, uint column_tile) {
    return slot + row_tile * TILE * STRIDE + column_tile * TILE_UNITS;
}

[ForceInline] uint4 gradient_unit(uint row, uint unit) {
    if (row >= params.rows || unit * 8 >= {{ final.outputs }}) return uint4(0);
    let values = grad_out_load8(row * {{ final.outputs }} + unit * 8, {{ final.outputs }} - unit * 8);
    return pack_halves({ values[0] * scale, values[1] * scale });
}

{# Defines `sums`: this subgroup's part of a layer's pre-activation. #}
#macro pre_activation(index)
#set tiling = ROW_TILINGS[index + 1]
    Sums sums[{{ tiling.tall }}][{{ tiling.wide }}];
    {{ over("j", tiling.wide) }} {
        let start = bias{{ index }}({{ column_of(tiling) }});
        {{ over("i", tiling.tall) }} sums[i][j] = start;
    }
    {{ matmul("sums", tiling.tall, tiling.wide, LAYERS[index].in_tiles,
        "staged_left(in_slot(%d, %s, k), STRIDE)" % (SLOTS[index], row_of(tiling)),
        "weight%d(%s, k)" % (index, column_of(tiling))) }}
#endmacro

{# What a block reads from device memory: (name, its function, its slot, units to a row). #}
#set streams = [("inputs", "input_unit", SLOTS[0], LAYERS[0].in_tiles * tile_units)] + (
    [("gradients", "gradient_unit", SLOTS[last + 1], final.out_tiles * tile_units)] if final.activation is none else [])
{% macro loads(units) %}{{ -(-ROW_TILES * TRAITS.tile * units // THREADS) }}{% endmacro %}

#macro fetch(first)
#for name, function, slot, units in streams
    {{ over("load_index", loads(units) | int) }} {
        let unit = load_index * THREADS + thread;
        {{ name }}[load_index] = {{ function }}({{ first }} + unit / {{ units }}, unit % {{ units }});
    }
#endfor
#endmacro

void run(uint group, uint thread) {
    if (!prepare_matrices(thread)) return;
    let subgroup = subgroup_index();
    scale = {{ "loss_scale_load(0)" if loss_scale else "1.0" }};
    inverse_scale = 1.0 / scale;
#for layer in LAYERS
    {{ zeros("dweight%d" % loop.index0, WEIGHT_TILINGS[loop.index0]) }}
    {{ zeros("dbias%d" % loop.index0, BIAS_TILINGS[loop.index0]) if layer.first_bias is not none }}
#endfor
#for name, function, slot, units in streams
    uint4 {{ name }}[{{ loads(units) }}];
#endfor
    {{ fetch("group * ROWS") }}

    for (uint first = group * ROWS; first < params.rows; first += params.groups * ROWS) {
        GroupMemoryBarrierWithGroupSync();
#for name, function, slot, units in streams
        {{ over("load_index", loads(units) | int) }} {
            let unit = load_index * THREADS + thread;
            let at = {{ slot }} + unit / {{ units }} * STRIDE + unit % {{ units }};
            if (unit < ROWS * {{ units }}) stage[at] = {{ name }}[load_index];
        }
#endfor
        GroupMemoryBarrierWithGroupSync();
        {{ fetch("first + params.groups * ROWS") }}

#for index in range(last + (final.activation is not none))
#set tiling = ROW_TILINGS[index + 1]
#call if_active(tiling)
        {{ pre_activation(index) }}
        {{ each_tile(tiling) }} {
#if index < last
            let result = activated{{ index }}(sums[i][j], left + j);
#else
            let incoming = grad_out_load_tile(
                first + (top + i) * TILE, (left + j) * TILE, params.rows, {{ final.outputs }});
            let result = through{{ index }}(sums[i][j], with_scale(incoming));
#endif
            stage_sums(result, in_slot({{ SLOTS[index + 1] }}, top + i, left + j), STRIDE);
        }
#endcall
        GroupMemoryBarrierWithGroupSync();
#endfor

#for index in range(last, -1, -1)
#set layer = LAYERS[index]
#set inputs = "staged_right(in_slot(%d, k, %s), STRIDE)" % (SLOTS[index], column_of(WEIGHT_TILINGS[index]))
#for name, tiling, right in (
    ("dweight", WEIGHT_TILINGS[index], inputs),
    ("dbias", BIAS_TILINGS[index], "filled_right(1.0h)")) if name == "dweight" or layer.first_bias is not none
#call if_active(tiling)
        {{ matmul(name ~ index, tiling.tall, tiling.wide, ROW_TILES,
            "staged_left_transposed(in_slot(%d, k, %s), STRIDE)" % (SLOTS[index + 1], row_of(tiling)), right) }}
#endcall
#endfor

#if index > 0 or dx
#set tiling = ROW_TILINGS[index]
#set below = LAYERS[index - 1].activation
        {
        {{ zeros("delta", tiling) }}
#call if_active(tiling)
        {{ matmul("delta", tiling.tall, tiling.wide, layer.out_tiles,
            "staged_left(in_slot(%d, %s, k), STRIDE)" % (SLOTS[index + 1], row_of(tiling)),
            "transposed%d(%s, k)" % (index, column_of(tiling))) }}
#if index == 0
        {{ each_tile(tiling) }} {
            let result = without_scale(delta[i][j]);
            dx_store_tile(result, first + (top + i) * TILE, (left + j) * TILE, params.rows, {{ layer.inputs }});
        }
#elif below in ("relu", "leaky_relu")
        // These keep the sign of their pre-activation, which is all that their slopes need.
        {{ each_tile(tiling) }} {
            let results = staged_sums(in_slot({{ SLOTS[index] }}, top + i, left + j), STRIDE);
            delta[i][j] = through{{ index - 1 }}(results, delta[i][j]);
        }
#elif below is not none
        {{ pre_activation(index - 1) }}
        {{ each_tile(tiling) }} delta[i][j] = through{{ index - 1 }}(sums[i][j], delta[i][j]);
#endif
#endcall
#if index > 0
        GroupMemoryBarrierWithGroupSync();
#call if_active(tiling)
        {{ each_tile(tiling) }} stage_sums(delta[i][j], in_slot({{ SLOTS[index] }}, top + i, left + j), STRIDE);
#endcall
        GroupMemoryBarrierWithGroupSync();
#endif
        }
#endif
#endfor
    }

#for layer in LAYERS
#set index = loop.index0
#for name, tiling, columns in (
    ("dweight", WEIGHT_TILINGS[index], layer.inputs),
    ("dbias", BIAS_TILINGS[index], 1)) if name == "dweight" or layer.first_bias is not none
#call if_active(tiling)
        {{ each_tile(tiling) }} {
            let total = without_scale({{ name }}{{ index }}[i][j]);
            {{ name }}{{ index }}_add_tile(
                total, (top + i) * TILE, (left + j) * TILE, {{ layer.outputs }}, {{ columns }});
        }
#endcall
#endfor
#endfor
}
