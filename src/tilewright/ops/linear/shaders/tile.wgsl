// One tile of left · rightᵀ: TILE_ROWS rows (32, 64 or 128) by 128 columns, over DEPTH, with THREADS = 2 * TILE_ROWS.
//
// The shader that includes this defines, with rows and columns counted inside the tile:
//   fn tile_left(row: u32, k: u32) -> vec4f        elements k to k + 3, where k < DEPTH; zeros past an edge
//   fn tile_right(column: u32, k: u32) -> vec4f
//   fn tile_finish(row: u32, column: u32, low: vec4f, high: vec4f)    the four results at `column`, and at column + 64
// and every thread calls `multiply_tile(thread)`, or `multiply_slab` for a part of the depth.
//
// A thread keeps 8 × 8 results, so four shared reads feed 64 multiplications. Operands pass through shared memory in
// slices 16 deep, as 4 × 4 blocks transposed in registers, and the next slice loads while this one is multiplied.
#set BLOCKS = TILE_ROWS + 128
#set FETCHES = (BLOCKS + THREADS - 1) // THREADS

// One line for each k: the left rows in fours, the right columns in fours, and padding against bank conflicts.
const LEFT_QUADS = TILE_ROWS / 4u;
const TILE_LINE = LEFT_QUADS + 32u + 1u;
var<workgroup> tile_slice: array<array<vec4f, TILE_LINE>, 16>;

fn tile_fetch(block: u32, start: u32) -> mat4x4f {
    let k = start + block % 4u * 4u;
    let first = block / 4u * 4u;
    if k >= DEPTH || block >= {{ BLOCKS }}u {
        return mat4x4f();
    }
    if first < TILE_ROWS {
        return mat4x4f(tile_left(first, k), tile_left(first + 1u, k), tile_left(first + 2u, k), tile_left(first + 3u, k));
    }
    let column = first - TILE_ROWS;
    return mat4x4f(tile_right(column, k), tile_right(column + 1u, k), tile_right(column + 2u, k), tile_right(column + 3u, k));
}

fn tile_stage(block: u32, values: mat4x4f) {
    if block < {{ BLOCKS }}u {
        let by_depth = transpose(values);
#for step in range(4)
        tile_slice[block % 4u * 4u + {{ step }}u][block / 4u] = by_depth[{{ step }}];
#endfor
    }
}

// `first` is a multiple of 16, and so is `stop`, unless it is DEPTH.
fn multiply_slab(thread: u32, first: u32, stop: u32) {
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
        for (var line = 0u; line < 16u; line++) {
            let left0 = tile_slice[line][row_quad];
            let left1 = tile_slice[line][row_quad + LEFT_QUADS / 2u];
            let right_low = tile_slice[line][LEFT_QUADS + column_quad];
            let right_high = tile_slice[line][LEFT_QUADS + 16u + column_quad];
#for row in range(8)
            low{{ row }} += left{{ row // 4 }}[{{ row % 4 }}] * right_low;
            high{{ row }} += left{{ row // 4 }}[{{ row % 4 }}] * right_high;
#endfor
        }
        workgroupBarrier();
    }
#for row in range(8)
    tile_finish(4u * row_quad + {{ row % 4 + row // 4 * TILE_ROWS // 2 }}u, 4u * column_quad, low{{ row }}, high{{ row }});
#endfor
}

fn multiply_tile(thread: u32) {
    multiply_slab(thread, 0u, DEPTH);
}
