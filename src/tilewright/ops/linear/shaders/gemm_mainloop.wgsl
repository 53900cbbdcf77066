// The GEMM main loop: one tile of A · Bᵀ, BLOCK_M rows (32, 64 or 128) by 128 columns, with THREADS = 2 * BLOCK_M.
//
// The shader that includes this defines, with rows and columns counted inside the tile:
//   fn load_a(row: u32, k: u32) -> vec4f        elements k to k + 3, where k < K; zeros past an edge
//   fn load_b(column: u32, k: u32) -> vec4f
//   fn store_tile(row: u32, column: u32, low: vec4f, high: vec4f)    the four results at `column`, and at column + 64
// and every thread calls `mainloop`.
//
// A thread keeps 8 × 8 accumulators, so four shared reads feed 64 FMAs. Operands pass through shared memory, 16 of K at
// a time, as 4 × 4 blocks transposed in registers, and the next stage loads while this one is multiplied.
#set BLOCKS = BLOCK_M + 128
#set FETCHES = (BLOCKS + THREADS - 1) // THREADS

// For each k: A's rows in fours, B's columns in fours, and padding against bank conflicts.
const A_QUADS = BLOCK_M / 4u;
const STAGE_STRIDE = A_QUADS + 32u + 1u;
var<workgroup> staged: array<array<vec4f, STAGE_STRIDE>, 16>;

fn tile_fetch(block: u32, start: u32) -> mat4x4f {
    let k = start + block % 4u * 4u;
    let first = block / 4u * 4u;
    if k >= K || block >= {{ BLOCKS }}u {
        return mat4x4f();
    }
    if first < BLOCK_M {
        return mat4x4f(load_a(first, k), load_a(first + 1u, k), load_a(first + 2u, k), load_a(first + 3u, k));
    }
    let column = first - BLOCK_M;
    return mat4x4f(load_b(column, k), load_b(column + 1u, k), load_b(column + 2u, k), load_b(column + 3u, k));
}

fn tile_stage(block: u32, values: mat4x4f) {
    if block < {{ BLOCKS }}u {
        let by_k = transpose(values);
#for step in range(4)
        staged[block % 4u * 4u + {{ step }}u][block / 4u] = by_k[{{ step }}];
#endfor
    }
}

// `first` is a multiple of 16, and so is `stop`, unless it is K.
fn mainloop(thread: u32, first: u32, stop: u32) {
    let row_quad = thread / 16u;
    let column_quad = thread % 16u;
#for row in range(8)
    var low{{ row }} = vec4f();
    var high{{ row }} = vec4f();
#endfor
#for fetch in range(FETCHES)
    var fetched{{ fetch }} = tile_fetch(thread + {{ fetch }}u * THREADS, first);
#endfor
    for (var start = first; start < stop; start += 16u) {
#for fetch in range(FETCHES)
        tile_stage(thread + {{ fetch }}u * THREADS, fetched{{ fetch }});
#endfor
        workgroupBarrier();
#for fetch in range(FETCHES)
        fetched{{ fetch }} = tile_fetch(thread + {{ fetch }}u * THREADS, start + 16u);
#endfor
        for (var k = 0u; k < 16u; k++) {
            let a0 = staged[k][row_quad];
            let a1 = staged[k][row_quad + A_QUADS / 2u];
            let b_low = staged[k][A_QUADS + column_quad];
            let b_high = staged[k][A_QUADS + 16u + column_quad];
#for row in range(8)
            low{{ row }} += a{{ row // 4 }}[{{ row % 4 }}] * b_low;
            high{{ row }} += a{{ row // 4 }}[{{ row % 4 }}] * b_high;
#endfor
        }
        workgroupBarrier();
    }
#for row in range(8)
    store_tile(4u * row_quad + {{ row % 4 + row // 4 * BLOCK_M // 2 }}u, 4u * column_quad, low{{ row }}, high{{ row }});
#endfor
}
