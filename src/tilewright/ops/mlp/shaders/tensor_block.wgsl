{#
What the forward and backward kernels on tensor cores share. Call `definitions()` once, and `places()` first in `run`.

A block of rows lies in `halves`, in units of 8 values. Only memory can tell a tile's elements apart, so a layer has two
steps, with a barrier after each. The subgroups split the matmul, and leave it in `sums`. Then PARTS threads share each
row: each takes some of its units as `values0`, `values1` ..., works on them in float32, and stages them as float16.

With SCALED, each row of each layer has a power of 2 of its own, its `factor`, and so has each layer's weight.
#}
#import "matrices.wgsl" as mma with context
#from "ops/activation/shaders/formulas.wgsl" import activation, helpers
#set PARTS = THREADS // BLOCK_ROWS
{# Neighbours take the same unit of several rows, which lie in other banks. With SCALED, a row stays in one subgroup. #}
#set PART_STEP = [8, MATRIX.lanes // PARTS] | min if SCALED else 16

#macro definitions()
{{ mma.definitions() }}
{{ helpers() }}
#for layer in LAYERS
{{ activation("activate%d_" % loop.index0, layer.activation) }}
#endfor

var<workgroup> halves: array<vec4u, BLOCK_ROWS * STRIDE>;
var<workgroup> sums: array<vec4u, BLOCK_ROWS * SUMS_STRIDE>;

fn summed(row: u32, unit: u32) -> Floats8 {
    let at = row * SUMS_STRIDE + 2u * unit;
    return Floats8(bitcast<vec4f>(sums[at]), bitcast<vec4f>(sums[at + 1u]));
}

// Padding must stay 0: an infinite input makes it NaN, which would reach every output of the next layer.
fn without_padding(values: Floats8, unit: u32, width: u32) -> Floats8 {
    let columns = 8u * unit + vec4u(0u, 1u, 2u, 3u);
    return Floats8(select(vec4f(), values[0], columns < vec4u(width)), select(vec4f(), values[1], columns + 4u < vec4u(width)));
}

#if SCALED
// The largest exponent, plus 1, in the top byte. That of infinity and NaN wraps to 0.
fn size_bits(values: Floats8) -> u32 {
    let sizes = max(bitcast<vec4u>(values[0]) * 2u + 0x1000000u, bitcast<vec4u>(values[1]) * 2u + 0x1000000u);
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

fn row_scale(own: u32) -> f32 {
    var size = max(own, 0x1000000u);
#for bit in range(PARTS.bit_length() - 1)
    size = max(size, subgroupShuffleXor(size, {{ PART_STEP * 2 ** bit }}u));
#endfor
    return float16_scale(bitcast<f32>((size - 0x1000000u) / 2u));
}
#endif
#endmacro

#macro places()
    let subgroup = thread / LANES;
    let part = thread / {{ PART_STEP }}u % {{ PARTS }}u;
    let row = thread / {{ PART_STEP * PARTS }}u * {{ PART_STEP }}u + thread % {{ PART_STEP }}u;
#endmacro

{# `caller(turn)` for each of this thread's units that starts within `width`. It sees `unit`. #}
#macro each_unit(width)
#for turn in range((width + 8 * PARTS - 1) // (8 * PARTS))
    if {{ "true" if 8 * PARTS * (turn + 1) <= width else "8u * part < %du" % (width - 8 * PARTS * turn) }} {
        let unit = part + {{ turn * PARTS }}u;
{{ caller(turn) }}
    }
#endfor
#endmacro

{# Zeros, in `name0`, `name1` ..., for this thread's share of a row. #}
#macro declare(name, tiles, type="Floats8")
#for turn in range((2 * tiles + PARTS - 1) // PARTS)
    var {{ name }}{{ turn }} = {{ type }}();
#endfor
#endmacro

{# Rows past the last repeat it: zeros might overflow where no real row does. #}
#macro fetch(operand, width, first)
#call(turn) each_unit(width)
        {{ operand.name }}_next{{ turn }} = {{ operand.name }}_fetch8(min({{ first }} + row, params.rows - 1u) * {{ width }}u + 8u * unit, {{ width }}u - 8u * unit);
#endcall
#endmacro

{# Puts `values` into a slot, and with SCALED sets `factor`. #}
#macro stage(slot, width, factor)
#set tiles = (width + 15) // 16
#if width % 16
#call(turn) each_unit(16 * tiles)
        values{{ turn }} = without_padding(values{{ turn }}, unit, {{ width }}u);
#endcall
#endif
#if SCALED
    let scale = row_scale({% for turn in range((2 * tiles + PARTS - 1) // PARTS) %}max(size_bits(values{{ turn }}), {% endfor %}0u{{ ")" * ((2 * tiles + PARTS - 1) // PARTS) }});
    {{ factor }} = inverse_power_of_two(scale);
#endif
#call(turn) each_unit(16 * tiles)
        halves[row * STRIDE + {{ slot }}u + unit] = operand_bits(values{{ turn }}{{ " * scale" if SCALED }});
#endcall
#endmacro

#macro stage_inputs(factor)
    {
#if x.aligned and not SCALED
#call(turn) each_unit(16 * LAYERS[0].in_tiles)
        halves[row * STRIDE + unit] = x_next{{ turn }};
#endcall
#else
{{ declare("values", LAYERS[0].in_tiles) }}
#call(turn) each_unit(LAYERS[0].inputs)
        values{{ turn }} = x_decode8(x_next{{ turn }});
#endcall
{{ stage(0, LAYERS[0].inputs, factor) }}
#endif
    }
#endmacro

{# A unit of the matmul with a layer's weight, from a row that has `factor`. #}
#macro product(index, factor)
summed(row, unit){{ " * packed_load(FIRST_FACTOR + %du) * %s" % (4 * index, factor) if SCALED }}
{%- endmacro %}

#macro pre_activation(index, factor)
#set at = LAYERS[index].first_bias
{{ product(index, factor) }}{{ " + Floats8(packed_load4(%du + 8u * unit, 4u), packed_load4(%du + 8u * unit, 4u))" % (at, at + 4) if at is not none }}
{%- endmacro %}

#macro both(function, values)
Floats8({{ function }}4({{ values }}[0]), {{ function }}4({{ values }}[1]))
{%- endmacro %}

{# Where this subgroup's tiles lie. Those past the edge repeat the last. #}
#macro tile_row(tiling, i)
{# The remainder shows that no load needs a guard. #}
#set row = "(subgroup / %du %% %du * %du + %du)" % (tiling.across, tiling.active // tiling.across, tiling.tall, i)
{{ "min(%s, %du)" % (row, tiling.rows - 1) if tiling.rows % tiling.tall else row }}
{%- endmacro %}

#macro tile_column(tiling, j)
#set column = "(subgroup %% %du * %du + %du)" % (tiling.across, tiling.wide, j)
{{ "min(%s, %du)" % (column, tiling.columns - 1) if tiling.columns % tiling.wide else column }}
{%- endmacro %}

#macro is_active(tiling)
{{ "true" if tiling.active * MATRIX.lanes == THREADS else "subgroup < %du" % tiling.active }}
{%- endmacro %}

{# `caller(i, j)` for each tile that this subgroup owns. #}
#macro each_tile(tiling)
#for i in range(tiling.tall)
#for j in range(tiling.wide)
    if true{{ " && subgroup / %du * %du + %du < %du" % (tiling.across, tiling.tall, i, tiling.rows) if tiling.rows % tiling.tall }}{{ " && subgroup %% %du * %du + %du < %du" % (tiling.across, tiling.wide, j, tiling.columns) if tiling.columns % tiling.wide }} {
{{ caller(i, j) }}
    }
#endfor
#endfor
#endmacro

#macro weight_tile(first_tile, tiling, steps, j, k)
#set at = "params.packed_base / 4u + 32u * (%du + %s * %du + %s)" % (first_tile, tile_column(tiling, j), steps, k)
{{ mma.load_left("packed_0", at, 2) }}
{%- endmacro %}

#macro hold(first_tile, tiling, steps)
#for j in range(tiling.wide if HELD else 0)
#for step in range(steps)
    let held{{ first_tile }}_{{ j }}_{{ step }} = {{ weight_tile(first_tile, tiling, steps, j, "%du" % step) }};
#endfor
#endfor
#endmacro

{# sums = a slot of `steps` tiles, times the packed tiles from `first_tile`. It is computed as its transpose, which
   stores faster. #}
#macro matmul(slot, first_tile, tiling, steps)
    if {{ is_active(tiling) }} {
#for tile in range(tiling.tall * tiling.wide)
        var sums{{ tile }} = Sums();
#endfor
#call(step) mma.each("k", steps)
#for i in range(tiling.tall)
#set at = "%s * 16u * STRIDE + %du + 2u * k" % (tile_row(tiling, i), slot)
        let rows{{ i }} = {{ mma.load_right("halves", at, STRIDE, transposed=true) }};
#endfor
#for j in range(tiling.wide)
        let weight{{ j }} = {{ "held%d_%d_%d" % (first_tile, j, step) if HELD else weight_tile(first_tile, tiling, steps, j, "k") }};
#for i in range(tiling.tall)
        sums{{ i * tiling.wide + j }} = multiply_add(weight{{ j }}, rows{{ i }}, sums{{ i * tiling.wide + j }});
#endfor
#endfor
#endcall
#call(i, j) each_tile(tiling)
        {{ mma.store_sums("sums", "%s * 16u * SUMS_STRIDE + 4u * %s" % (tile_row(tiling, i), tile_column(tiling, j)), SUMS_STRIDE, "sums%d" % (i * tiling.wide + j), transposed=true) | trim }}
#endcall
    }
#endmacro
