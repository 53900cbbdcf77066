// The GEMM main loop on float16 operands: BLOCK_M rows by 128 columns.
//
// Operands pass through workgroup memory as float16, BLOCK_K at a time, and the next stage loads while this one is
// multiplied. x and `factors` come from to_float16.wgsl.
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
{# So many threads share a row. A piece is 8 dense values, or a group of quantised ones. #}
#set B_SHARERS = GROUPS if PARTS else [BLOCK_K // 8, 8] | min
#set A_ROWS, B_ROWS = THREADS // 4, THREADS // B_SHARERS
#set A_PASSES, B_PASSES = range((BLOCK_M + A_ROWS - 1) // A_ROWS), range((128 + B_ROWS - 1) // B_ROWS)
#set B_PIECES = range(1 if PARTS else BLOCK_K // 8 // B_SHARERS)
#set IS_SCALED = PARTS or weight.dtype != "float16" or not MATRIX

{{ products.definitions() }}
const GUESSED_SCALE = {{ products.GUESS if IS_SCALED else 1.0 }};

// In slabs of 16 rows, as matrices.wgsl advises.
var<workgroup> staged: array<array<vec4u, {{ 16 * STRIDE }}>, {{ [(BLOCK_M + 128) // 16, products.SCRATCH] | max }}>;
var<workgroup> bounds: array<atomic<u32>, 128>;
var<workgroup> misses: atomic<u32>;
var<workgroup> column_factors: array<f32, 128>;

{# Where four threads share a row, neighbours take rows four apart, which lie in other banks. #}
#macro row_of(sharers)
#if sharers == 4 and THREADS % 32 == 0
thread / 32u * 8u + thread / 4u % 2u * 4u + thread / 8u % 4u
{%- else %}
thread / {{ sharers }}u
{%- endif %}
{%- endmacro %}

#macro declare_stage()
#for pass in A_PASSES
#for piece in range(GROUPS)
    var a{{ pass }}_{{ piece }} = vec4u();
#endfor
#endfor
#for pass in B_PASSES
#for piece in B_PIECES
    var b{{ pass }}_{{ piece }} = {{ "Packed" if PARTS else "weight_Fetched" }}();
#endfor
#endfor
#endmacro

#macro fetch(start)
#for pass in A_PASSES
#for piece in range(GROUPS)
    a{{ pass }}_{{ piece }} = x_fetch8(a_start{{ pass }} + ({{ start }} + {{ 32 * piece }}u) * params.x_rows, 8u);
#endfor
#endfor
#for pass in B_PASSES
#for piece in B_PIECES
#if PARTS
    if b_first < 128u {
        b{{ pass }}_0 = weight_fetch(b_row{{ pass }}, group_at({{ start }} + b_k));
    }
#else
    b{{ pass }}_{{ piece }} = dense_fetch(b_row{{ pass }}, {{ start }} + b_k + {{ 8 * B_SHARERS * piece }}u);
#endif
#endfor
#endfor
#endmacro

#macro place(row, rows_on, unit, units_on)
staged[{{ row }} / 16u + {{ rows_on // 16 }}u][({{ row }} % 16u + {{ rows_on % 16 }}u) * {{ STRIDE }}u + {{ unit }} + {{ units_on }}u]
{%- endmacro %}

#macro stage(start)
    // Decoded ahead of the barrier, while other subgroups still multiply.
#for pass in B_PASSES
#if PARTS
    var halves{{ pass }} = Halves();
    if {{ "b_first < 128u" if B_ROWS > 128 else "true" }} {
        halves{{ pass }} = weight_halves(b{{ pass }}_0, b_row{{ pass }}, group_at({{ start }} + b_k), scale{{ pass }});
        bound{{ pass }} = max(bound{{ pass }}, halves{{ pass }}.bound);
    }
#else
#for piece in B_PIECES
    let halves{{ pass }}_{{ piece }} = dense_halves(b{{ pass }}_{{ piece }}, scale{{ pass }}, &bound{{ pass }});
#endfor
#endif
#endfor
    workgroupBarrier();
#for pass in A_PASSES
    if {{ "a_first < BLOCK_M" if A_ROWS > BLOCK_M else "true" }} {
#for piece in range(GROUPS)
        {{ place("a_first", pass * A_ROWS, "thread % 4u", 4 * piece) }} = a{{ pass }}_{{ piece }};
#endfor
    }
#endfor
#for pass in B_PASSES
    if {{ "b_first < 128u" if B_ROWS > 128 else "true" }} {
#for index in range(4 if PARTS else B_PIECES | length)
#set value = "halves%d.values[%d]" if PARTS else "halves%d_%d"
        {{ place("b_first", BLOCK_M + pass * B_ROWS, "b_k / 8u", index * (1 if PARTS else B_SHARERS)) }} = {{ value % (pass, index) }};
#endfor
    }
#endfor
    workgroupBarrier();
#endmacro

#if PARTS
// Past K it is the last group again, which meets x's zeros.
fn group_at(k: u32) -> u32 {
    return {{ "min(k, K - 32u)" if K % BLOCK_K else "k" }} / 32u;
}
#else
fn dense_fetch(row: u32, k: u32) -> weight_Fetched {
#if K % BLOCK_K
    if k >= K {
        return weight_Fetched();
    }
#endif
    return weight_fetch8(row * K + k, K - k);
}

fn dense_halves(fetched: weight_Fetched, scale: f32, bound: ptr<function, f32>) -> vec4u {
#if weight.aligned and not IS_SCALED
    return fetched;
#else
    let values = weight_decode8(fetched);
    *bound = max(*bound, largest8(values));
    return operand_bits(values * scale);
#endif
}
#endif

// `first` is a multiple of BLOCK_K, and so is `stop`, unless it is K.
fn mainloop(index: u32, first: u32, stop: u32) {
    // Tint drops the bounds checks that it can prove needless within one function, and the counters of plain loops.
    let thread = index % THREADS;
    let steps = (max(stop, first) - first + BLOCK_K - 1u) / BLOCK_K;
    let a_first = {{ row_of(4) | trim }};
    let b_first = {{ "thread / %du" % GROUPS if PARTS else row_of(B_SHARERS) | trim }};
    let b_k = thread % {{ B_SHARERS }}u * {{ 32 if PARTS else 8 }}u;
#for pass in A_PASSES
    let a_start{{ pass }} = a_row((a_first + {{ pass * A_ROWS }}u) % BLOCK_M) * 32u + thread % 4u * 8u;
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

    for (var attempt = 0u; attempt < {{ 2 if IS_SCALED else 1 }}u; attempt++) {
{{ products.clear() }}
        {
            // An empty split loads a stage too.
            let opening = select(0u, first, steps > 0u);
{{ declare_stage() }}
{{ fetch("opening") }}
{{ stage("opening") }}
        }
        // No load is carried from one step to the next: NVIDIA's compiler would copy its registers, and so wait for it.
        for (var step = 0u; step < steps; step++) {
            let start = first + step * BLOCK_K + BLOCK_K;
{{ declare_stage() }}
            // In a branch, which keeps the compiler from moving the loads down past the products.
            if step + 1u < steps {
{{ fetch("start") }}
            }
{{ products.multiply(STRIDE) }}
            if start < stop {
{{ stage("start") }}
            }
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
