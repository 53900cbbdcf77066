// dst = source in dst's dtype, or zeros if there is no source. A thread moves four elements.

void run(uint group, uint thread) {
    let index = (group * THREADS + thread) * 4;
    if (index < params.count) {
        let remaining = params.count - index;
#set vector = "uint4" if dst.raw else "int4" if dst.dtype == "int32" else "float4"
        dst_store4(index, remaining, {{ vector }}({{ "source_load4(index, remaining)" if source else 0 }}));
    }
}
