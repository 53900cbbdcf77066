{# The products of float16_mainloop.wgsl on tensor cores, cut among SUBGROUPS_M × SUBGROUPS_N subgroups. #}
#import "matrices.wgsl" as mma with context
#set TILES_M, TILES_N = BLOCK_M // 16 // SUBGROUPS_M, 8 // SUBGROUPS_N
#set SCRATCH = 8 * SUBGROUPS_M
{# It suits rows whose largest weight is from 2^-12 to 16. #}
#set GUESS = 2048.0

#macro definitions()
{{ mma.definitions() }}
const LEAST_BOUND = 0.5f;
const MOST_BOUND = 32768.0f;

fn staged_column(index: u32) -> u32 {
    return index;
}

fn unscaled(sums: vec4u, column: u32) -> vec4f {
    return bitcast<vec4f>(sums) * vec4f({% for index in range(4) %}column_factors[column + {{ index }}u], {% endfor %});
}
#endmacro

#macro declare()
    let subgroup_m = thread / LANES / SUBGROUPS_N;
    let subgroup_n = thread / LANES % SUBGROUPS_N;
#for tile in range(TILES_M * TILES_N)
    var sums{{ tile }}: Sums;
#endfor
#endmacro

#macro clear()
#for tile in range(TILES_M * TILES_N)
        sums{{ tile }} = Sums();
#endfor
#endmacro

#macro multiply(STRIDE)
            let lefts = subgroup_m * {{ TILES_M }}u;
            let rights = BLOCK_M / 16u + subgroup_n * {{ TILES_N }}u;
#for step in range(BLOCK_K // 16)
            {
#for m in range(TILES_M)
                let left{{ m }} = {{ mma.load_left("staged[lefts + %du]" % m, "%du" % (2 * step), STRIDE) }};
#endfor
#for n in range(TILES_N)
                let right{{ n }} = {{ mma.load_right("staged[rights + %du]" % n, "%du" % (2 * step), STRIDE, transposed=true) }};
#for m in range(TILES_M)
                sums{{ m * TILES_N + n }} = multiply_add(left{{ m }}, right{{ n }}, sums{{ m * TILES_N + n }});
#endfor
#endfor
            }
#endfor
#endmacro

#macro store(STRIDE)
    // Through workgroup memory, a row of tiles of each subgroup at a time.
    for (var m = 0u; m < {{ TILES_M }}u; m++) {
        workgroupBarrier();
#for m in range(TILES_M)
        if m == {{ m }}u {
#for n in range(TILES_N)
            {{ mma.store_sums("staged[subgroup_m * 8u + subgroup_n * %du + %du]" % (TILES_N, n), "0u", STRIDE, "sums%d" % (m * TILES_N + n)) | trim }}
#endfor
        }
#endfor
        workgroupBarrier();
        for (var index = thread; index < SUBGROUPS_M * 256u; index += THREADS) {
            let row = (index / 256u * {{ TILES_M }}u + m) * 16u + index / 16u % 16u;
            let slab = index / 256u * 8u + index % 16u / 4u;
            let place = index / 16u % 16u * {{ STRIDE }}u + index % 4u;
            let column = index % 16u * 4u;
            let factor = factors_load(a_row(row));
            store_tile(row, column, unscaled(staged[slab][place], column) * factor, unscaled(staged[slab + 4u][place], column + 64u) * factor);
        }
    }
#endmacro
