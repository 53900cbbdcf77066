// dst = source in dst's dtype, or zeros if there is no source. A thread moves four elements.

fn run(group: u32, thread: u32) {
    let index = (group * THREADS + thread) * 4u;
    if index < params.count {
        let remaining = params.count - index;
#if source
        let values = source_load4(index, remaining);
        dst_store4(index, remaining, {{ "vec4u" if dst.raw else "vec4i" if dst.dtype == "int32" else "vec4f" }}(values));
#else
        dst_store4(index, remaining, vec4u());
#endif
    }
}
