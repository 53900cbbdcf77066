// The GEMM main loop on float16 operands: BLOCK_M rows by 128 columns.
//
// Operands pass through workgroup memory as float16, BLOCK_K at a time, and the next stage loads while this one is
// multiplied. With two STAGES, one barrier a step is enough. x and `factors` come from to_float16.wgsl.
//
// A weight's range is not known ahead, and finding it would take a pass over it. So each of its rows is first scaled by a
// guess, and measured on the way. If one's largest value does not then lie from LEAST_BOUND to MOST_BOUND, the tile is made
// again, with the right scales.
#if MATRIX
#import "ops/linear/shaders/tensor_products.wgsl" as products with context
#else
#import "ops/linear/shaders/paired_products.wgsl" as products with context
#endif
#if PARTS
#from "quant/shaders/halves.wgsl" import group_halves
{{ group_halves("weight", PARTS) }}
#endif
#set STRIDE, GROUPS = BLOCK_K // 8 + 1, BLOCK_K // 32
#set STAGE = (BLOCK_M + 128) // 16
{# Four threads share a row of dense values, and a group of quantised ones has its own. #}
#set A_ROWS, B_ROWS = THREADS // 4, THREADS // (GROUPS if PARTS else 4)
#set A_PASSES, B_PASSES = range((BLOCK_M + A_ROWS - 1) // A_ROWS), range((128 + B_ROWS - 1) // B_ROWS)
#set B_PIECES = range(1 if PARTS else GROUPS)
#set IS_SCALED = PARTS or weight.dtype != "float16" or not MATRIX

{{ products.definitions() }}
const GUESSED_SCALE = {{ products.GUESS if IS_SCALED else 1.0 }};

// In slabs of 16 rows, as matrices.wgsl advises.
var<workgroup> staged: array<array<vec4u, {{ 16 * STRIDE }}>, {{ [STAGES * STAGE, products.SCRATCH] | max }}>;
var<workgroup> bounds: array<atomic<u32>, 128>;
var<workgroup> misses: atomic<u32>;
var<workgroup> column_factors: array<f32, 128>;

// Neighbours in a warp take rows four apart, which lie in other banks.
fn dense_row(thread: u32) -> u32 {
    let index = thread / 4u;
    return {{ "(index & ~7u) | ((index & 1u) << 2u) | ((index >> 1u) & 3u)" if A_ROWS % 8 == 0 else "index" }};
}

#macro fetch(start, declared)
#for pass in A_PASSES
#for piece in range(GROUPS)
    {{ declared }}a{{ pass }}_{{ piece }} = x_fetch8(a_start{{ pass }} + ({{ start }} + {{ 32 * piece }}u) * params.x_rows, 8u);
#endfor
#endfor
#for pass in B_PASSES
#for piece in B_PIECES
#if PARTS
    {{ declared }}b{{ pass }}_0 = Packed();
    if b_first < 128u {
        b{{ pass }}_0 = weight_fetch(b_row{{ pass }}, group_at({{ start }} + b_k));
    }
#else
    {{ declared }}b{{ pass }}_{{ piece }} = dense_fetch(b_row{{ pass }}, {{ start }} + b_k + {{ 32 * piece }}u);
#endif
#endfor
#endfor
#endmacro

#macro place(base, row, rows_on, unit, units_on)
staged[{{ base }} + {{ row }} / 16u + {{ rows_on // 16 }}u][({{ row }} % 16u + {{ rows_on % 16 }}u) * {{ STRIDE }}u + {{ unit }} + {{ units_on }}u]
{%- endmacro %}

#macro stage(start, base)
#for pass in A_PASSES
    if {{ "dense_row(thread) < BLOCK_M" if A_ROWS > BLOCK_M else "true" }} {
#for piece in range(GROUPS)
        {{ place(base, "dense_row(thread)", pass * A_ROWS, "thread % 4u", 4 * piece) }} = a{{ pass }}_{{ piece }};
#endfor
    }
#endfor
#for pass in B_PASSES
    if {{ "b_first < 128u" if B_ROWS > 128 else "true" }} {
#if PARTS
        let halves = weight_halves(b{{ pass }}_0, b_row{{ pass }}, group_at({{ start }} + b_k), scale{{ pass }});
        bound{{ pass }} = max(bound{{ pass }}, halves.bound);
#for index in range(4)
        {{ place(base, "b_first", BLOCK_M + pass * B_ROWS, "b_k / 8u", index) }} = halves.values[{{ index }}];
#endfor
#else
#for piece in B_PIECES
        {{ place(base, "b_first", BLOCK_M + pass * B_ROWS, "b_k / 8u", 4 * piece) }} = dense_halves(b{{ pass }}_{{ piece }}, scale{{ pass }}, &bound{{ pass }});
#endfor
#endif
    }
#endfor
#endmacro

#if PARTS
// Past K it is the last group again, which meets x's zeros.
fn group_at(k: u32) -> u32 {
    return {{ "min(k, K - 32u)" if K % BLOCK_K else "k" }} / 32u;
}
#else
alias Fetched = {{ "vec4u" if weight.aligned else "Floats8" }};

fn dense_fetch(row: u32, k: u32) -> Fetched {
#if K % BLOCK_K
    if k >= K {
        return Fetched();
    }
#endif
    return weight_fetch8(row * K + k, K - k);
}

fn dense_halves(fetched: Fetched, scale: f32, bound: ptr<function, f32>) -> vec4u {
#if weight.aligned and not IS_SCALED
    return fetched;
#else
    let values = weight_decode8(fetched);
    let sizes = max(abs(values[0]), abs(values[1]));
    *bound = max(*bound, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    let low = values[0] * scale;
    let high = values[1] * scale;
    return vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
#endif
}
#endif

// `first` is a multiple of BLOCK_K, and so is `stop`, unless it is K.
fn mainloop(thread: u32, first: u32, stop: u32) {
    let b_first = {{ "thread / %du" % GROUPS if PARTS else "dense_row(thread)" }};
    let b_k = {{ "thread %% %du * 32u" % GROUPS if PARTS else "thread % 4u * 8u" }};
#for pass in A_PASSES
    let a_start{{ pass }} = a_row((dense_row(thread) + {{ pass * A_ROWS }}u) % BLOCK_M) * 32u + thread % 4u * 8u;
#endfor
#for pass in B_PASSES
    let b_row{{ pass }} = b_row(staged_column((b_first + {{ pass * B_ROWS }}u) % 128u));
    var scale{{ pass }} = GUESSED_SCALE;
    var bound{{ pass }} = 0.0;
#endfor
{{ products.declare() }}
#if PARTS
    fill_code_values();
#endif
    for (var column = thread; column < 128u; column += THREADS) {
        atomicStore(&bounds[column], 0u);
        column_factors[column] = 1.0 / GUESSED_SCALE;
    }
    atomicStore(&misses, 0u);

    for (var attempt = 0u; attempt < {{ 2 if IS_SCALED else 1 }}u && first < stop; attempt++) {
{{ products.clear() }}
{{ fetch("first", "var ") }}
        var base = 0u;
        for (var start = first; start < stop; start += BLOCK_K) {
{{ stage("start", "base") }}
            workgroupBarrier();
            // The last step loads its own stage again, which needs no branch.
            let next = select(start, start + BLOCK_K, start + BLOCK_K < stop);
{{ fetch("next", "") }}
{{ products.multiply("base", STRIDE) }}
            {{ "base = select(0u, %du, base == 0u);" % STAGE if STAGES == 2 else "workgroupBarrier();" }}
        }
#if IS_SCALED
#for pass in B_PASSES
        atomicMax(&bounds[(b_first + {{ pass * B_ROWS }}u) % 128u], bitcast<u32>(bound{{ pass }}));
#endfor
        workgroupBarrier();
        for (var column = thread; column < 128u; column += THREADS) {
            let bound = atomicLoad(&bounds[column]);
            if attempt == 0u && bound != 0u && (bound < bitcast<u32>(LEAST_BOUND / GUESSED_SCALE) || bound > bitcast<u32>(MOST_BOUND / GUESSED_SCALE)) {
                column_factors[column] = inverse_power_of_two(float16_scale(bitcast<f32>(bound)) * (MOST_BOUND / 32768.0));
                atomicStore(&misses, 1u);
            }
        }
        if workgroupUniformLoad(&misses) == 0u {
            break;
        }
#for pass in B_PASSES
        scale{{ pass }} = inverse_power_of_two(column_factors[(b_first + {{ pass * B_ROWS }}u) % 128u]);
#endfor
#endif
    }
{{ products.store(STRIDE) }}
}
