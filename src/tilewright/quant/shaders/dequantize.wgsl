// out = the weight's values, in out's dtype. A thread decodes four adjacent elements.
#from "matrix.wgsl" import matrix
{{ matrix("weight", PARTS, WIDTH) }}

const QUADS = WIDTH / 4u;

fn run(group: u32, thread: u32) {
    let quad = group * THREADS + thread;
    if quad / QUADS < params.rows {
        out_store4(4u * quad, 4u, weight_at4(quad / QUADS, quad % QUADS * 4u));
    }
}
