// The gradients of a network on tensor cores, from recomputed activations. For each layer, last first:
//   dweight += deltaᵀ × inputs      dbias += Σ delta      delta = (delta × weight) * slope
//
// A workgroup takes every nth block of rows. It keeps a block's inputs to every layer side by side, in SLOTS, and each
// delta overwrites the activations that it belongs to. Each subgroup keeps a part of every dweight in registers. At the
// end they go to the workgroup's row of `partials`, which tensor_reduce.wgsl adds up.
//
// dweight is a sum over rows, so with SCALED they need one scale. That of the largest product so far is its `top`:
// each row of inputs is scaled down to it, and the sums are whenever it grows.
#include "limits.wgsl"
#import "matrices.wgsl" as mma with context
#import "tensor_block.wgsl" as block with context
#from "ops/activation/shaders/formulas.wgsl" import slope
{{ block.definitions() }}
#set last = LAYERS | length - 1
#set final = LAYERS[last]
#set recomputed = range(last + (final.activation is not none))
{{ slope("slope", LAYERS[0].activation) }}
{{ slope("slope_last", final.activation) }}

#if BY_SIGN
const BITS = vec4u(1u, 2u, 4u, 8u);

fn keep(z: Floats8) -> u32 {
    let bits = select(BITS, vec4u(), z[0] <= vec4f()) | select(16u * BITS, vec4u(), z[1] <= vec4f());
    return bits.x | bits.y | bits.z | bits.w;
}

fn slopes(kept: u32) -> Floats8 {
    let low = vec4f(slope(-1.0));
    return Floats8(select(vec4f(1.0), low, (vec4u(kept) & BITS) == vec4u()), select(vec4f(1.0), low, (vec4u(kept) & (16u * BITS)) == vec4u()));
}
#else
fn keep(z: Floats8) -> Floats8 {
    return {{ block.both("slope", "z") }};
}

fn slopes(kept: Floats8) -> Floats8 {
    return kept;
}
#endif

#if SCALED
// The sum of two factors' biased exponents.
var<workgroup> tops: array<atomic<u32>, {{ last + 1 }}>;

fn exponent_of(a: f32, b: f32) -> u32 {
    return (bitcast<u32>(a) >> 23u) + (bitcast<u32>(b) >> 23u);
}

fn halved(times: u32) -> f32 {
    return bitcast<f32>((127u - min(times, 127u)) << 23u);
}

fn rescaled(unit: vec4u, factor: f32) -> vec4u {
    return operand_bits(Floats8(vec4f(unpack2x16float(unit.x), unpack2x16float(unit.y)), vec4f(unpack2x16float(unit.z), unpack2x16float(unit.w))) * factor);
}
#endif

{# Takes `values` as the delta of a layer's outputs. #}
#macro stage_delta(index)
#if LAYERS[index].first_bias is not none
#call(turn) block.each_unit(LAYERS[index].outputs)
            dbias{{ index }}_{{ turn }} += values{{ turn }};
#endcall
#endif
{{ block.stage(SLOTS[index + 1], LAYERS[index].outputs, "delta_factor") }}
#if SCALED
            if exponent_of(factor{{ index }}, delta_factor) > top{{ index }} {
                atomicMax(&tops[{{ index }}], exponent_of(factor{{ index }}, delta_factor));
            }
#endif
#endmacro

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    let start = group * BLOCK_ROWS;
    let loss_scale = {{ "loss_scale_load(0u)" if loss_scale else "1.0" }};
{{ block.places() }}
{{ block.declare("x_next", LAYERS[0].in_tiles, "x_Fetched") }}
{{ block.declare("grad_out_next", final.out_tiles, "grad_out_Fetched") }}
{{ block.fetch(x, LAYERS[0].inputs, "start") }}
#for layer in LAYERS
#set index, tiling = loop.index0, WEIGHT_TILINGS[loop.index0]
{{ block.hold(layer.first_tile, TILINGS[index + 1], layer.in_tiles) if index in recomputed }}
{{ block.hold(layer.first_transposed, TILINGS[index], layer.out_tiles) if index > 0 or dx }}
{{ block.declare("dbias%d_" % index, layer.out_tiles) if layer.first_bias is not none }}
#for tile in range(tiling.tall * tiling.wide)
    var dweight{{ index }}_{{ tile }} = Sums();
#endfor
#if SCALED
    var top{{ index }} = 0u;
    atomicStore(&tops[{{ index }}], 0u);
#endif
#endfor
    workgroupBarrier();

    for (var first = start; first < params.rows; first += params.step) {
        var delta_factor = 1.0;
#for layer in LAYERS
        var factor{{ loop.index0 }} = 1.0;
{{ block.declare("kept%d_" % loop.index0, layer.out_tiles, "u32" if BY_SIGN else "Floats8") if not loop.last }}
#endfor
{{ block.stage_inputs("factor0") }}
{{ block.fetch(grad_out, final.outputs, "first") }}
{{ block.fetch(x, LAYERS[0].inputs, "first + params.step") }}
#for layer in LAYERS
#set index = loop.index0
#if index in recomputed
        workgroupBarrier();
{{ block.matmul(SLOTS[index], layer.first_tile, TILINGS[index + 1], layer.in_tiles) }}
        workgroupBarrier();
#endif
        {
{{ block.declare("values", layer.out_tiles) }}
#call(turn) block.each_unit(layer.outputs)
#if index in recomputed
            let z = {{ block.pre_activation(index, "factor%d" % index) }};
#endif
#if index < last
            kept{{ index }}_{{ turn }} = keep(z);
            values{{ turn }} = {{ block.both("activate%d_" % index, "z") }};
#else
            // Rows past the last have a delta of 0, and add nothing.
            if first + row < params.rows {
                let incoming = grad_out_decode8(grad_out_next{{ turn }}) * loss_scale;
                values{{ turn }} = {{ "mul8(incoming, %s)" % block.both("slope_last", "z") if index in recomputed else "incoming" }};
            }
#endif
#endcall
{{ block.stage(SLOTS[index + 1], layer.outputs, "factor%d" % (index + 1)) if index < last else stage_delta(index) }}
        }
#endfor

#for layer in LAYERS | reverse
#set index, tiling = loop.revindex0, WEIGHT_TILINGS[loop.revindex0]
        workgroupBarrier();
#if SCALED
        {
            let top = atomicLoad(&tops[{{ index }}]);
#call(turn) block.each_unit(layer.inputs)
            let at = row * STRIDE + {{ SLOTS[index] }}u + unit;
            halves[at] = rescaled(halves[at], halved(top - exponent_of(factor{{ index }}, delta_factor)));
#endcall
            if top != top{{ index }} {
#for tile in range(tiling.tall * tiling.wide)
                dweight{{ index }}_{{ tile }} = scale_sums(dweight{{ index }}_{{ tile }}, halved(top - top{{ index }}));
#endfor
                top{{ index }} = top;
            }
        }
        workgroupBarrier();
#endif
{{ block.matmul(SLOTS[index + 1], layer.first_transposed, TILINGS[index], layer.out_tiles) if index > 0 or dx }}
        if {{ block.is_active(tiling) }} {
#call mma.each("k", BLOCK_ROWS // 16)
#for i in range(tiling.tall)
            let left{{ i }} = {{ mma.load_left("halves", "16u * k * STRIDE + %du + 2u * %s" % (SLOTS[index + 1], block.tile_row(tiling, i)), STRIDE, transposed=true) }};
#endfor
#for j in range(tiling.wide)
            let right{{ j }} = {{ mma.load_right("halves", "16u * k * STRIDE + %du + 2u * %s" % (SLOTS[index], block.tile_column(tiling, j)), STRIDE) }};
#for i in range(tiling.tall)
            dweight{{ index }}_{{ i * tiling.wide + j }} = multiply_add(left{{ i }}, right{{ j }}, dweight{{ index }}_{{ i * tiling.wide + j }});
#endfor
#endfor
#endcall
        }
        workgroupBarrier();
#if index > 0
        {
{{ block.declare("values", layer.in_tiles) }}
#call(turn) block.each_unit(layer.inputs)
            values{{ turn }} = mul8({{ block.product(index, "delta_factor") }}, slopes(kept{{ index - 1 }}_{{ turn }}));
#endcall
{{ stage_delta(index - 1) }}
        }
#elif dx
        if first + row < params.rows {
#call(turn) block.each_unit(layer.inputs)
            dx_store8((first + row) * {{ layer.inputs }}u + 8u * unit, {{ layer.inputs }}u - 8u * unit, {{ block.product(0, "delta_factor") }} * (1.0 / loss_scale));
#endcall
        }
#endif
#endfor
    }

    let own = (params.partials_base + group * PARTIAL_SIZE) / 4u;
#for layer in LAYERS
#set index, tiling, piece = loop.index0, WEIGHT_TILINGS[loop.index0], PIECES[loop.index0]
    if {{ block.is_active(tiling) }} {
#call(i, j) block.each_tile(tiling)
        var total = dweight{{ index }}_{{ i * tiling.wide + j }};
#if SCALED
        total = scale_sums(scale_sums(total, bitcast<f32>((top{{ index }} / 2u) << 23u)), bitcast<f32>(((top{{ index }} + 1u) / 2u) << 23u));
#endif
        {{ mma.store_sums("partials_0", "own + %du + %du * %s + 4u * %s" % (piece.start // 4, 4 * piece.stride, block.tile_row(tiling, i), block.tile_column(tiling, j)), piece.stride // 4, "total") | trim }}
#endcall
    }
#if layer.first_bias is not none
    workgroupBarrier();
#call(turn) block.each_unit(16 * layer.out_tiles)
        sums[row * SUMS_STRIDE + 2u * unit] = bitcast<vec4u>(dbias{{ index }}_{{ turn }}[0]);
        sums[row * SUMS_STRIDE + 2u * unit + 1u] = bitcast<vec4u>(dbias{{ index }}_{{ turn }}[1]);
#endcall
    workgroupBarrier();
    for (var quad = thread; quad < {{ 4 * layer.out_tiles }}u; quad += THREADS) {
        var total = vec4f();
        for (var other = 0u; other < BLOCK_ROWS; other++) {
            total += bitcast<vec4f>(sums[other * SUMS_STRIDE + quad]);
        }
        partials_set_unit(own + {{ PIECES[last + 1 + index].start // 4 }}u + quad, bitcast<vec4u>(total));
    }
#endif
#endfor
}
