{#
The accessors of one operand `x`. Indices count elements from the array's start. A value is a float for every float
dtype, an int for int32, or the bits in a uint for a raw operand.

  x_load(i), x_store(i, value)                    always; every store needs x to be written
  x_load2(i, count), x_store2(i, count, values)   if its lanes are 2 or more
  x_load4(i, count), x_store4(i, count, values)   if its lanes are 4 or 8
  x_load8(i, count), x_store8(i, count, values)   if its lanes are 8: an array of two vectors of four
  x_load_halves(i, count)                         if its lanes are 8: eight float16 in a uint4
  x_add(i, value)                                 if x is an atomic float32 or int32
  x_raise(i, value)                               if x is an atomic int32: the maximum with a uint, neither negative

`i` is a multiple of the access's width, and `count` is how many elements remain in the row, at least 1. Lanes past
it load as 0 and are not stored. An aligned operand moves up to 16 bytes at once; any other moves single elements.
#}
#macro accessors(binding, float_atomics)
#set x = binding.name
#set size = 2 if binding.dtype in ("float16", "bfloat16") else 4
#set type = "uint" if binding.raw else "int" if binding.dtype == "int32" else "float"
#set codec = "raw" if binding.raw else binding.dtype

[ForceInline] uint64_t {{ x }}_at(uint i) { return params.{{ x }}_address + uint64_t(i) * {{ size }}; }

[ForceInline] {{ type }} {{ x }}_load(uint i) {
#if size == 2
    return unpack_{{ codec }}(uint(*(uint16_t*){{ x }}_at(i))).x;
#else
    return *({{ type }}*){{ x }}_at(i);
#endif
}

#if binding.writable
[ForceInline] void {{ x }}_store(uint i, {{ type }} value) {
#if size == 2
    *(uint16_t*){{ x }}_at(i) = uint16_t(pack_{{ codec }}({{ type }}2(value, 0)));
#else
    *({{ type }}*){{ x }}_at(i) = value;
#endif
}
#endif

#for width in (2, 4) if width <= binding.lanes
#set vector = type ~ width
#set unit = vector if size == 4 else "uint" if width == 2 else "uint2"
[ForceInline] {{ vector }} {{ x }}_load{{ width }}(uint i, uint count) {
#if not binding.aligned
    var values = {{ vector }}(0);
    [ForceUnroll] for (uint lane = 0; lane < {{ width }}; lane++) {
        if (lane < count) values[lane] = {{ x }}_load(i + lane);
    }
    return values;
#else
    let unit = loadAligned<{{ width * size }}>(({{ unit }}*){{ x }}_at(i));
#if size == 4
    return unit;
#elif width == 2
    return unpack_{{ codec }}(unit);
#else
    return {{ vector }}(unpack_{{ codec }}(unit.x), unpack_{{ codec }}(unit.y));
#endif
#endif
}

#if binding.writable
[ForceInline] void {{ x }}_store{{ width }}(uint i, uint count, {{ vector }} values) {
#if not binding.aligned
    [ForceUnroll] for (uint lane = 0; lane < {{ width }}; lane++) {
        if (lane < count) {{ x }}_store(i + lane, values[lane]);
    }
#else
#if size == 4
    let unit = values;
#elif width == 2
    let unit = pack_{{ codec }}(values);
#else
    let unit = uint2(pack_{{ codec }}(values.xy), pack_{{ codec }}(values.zw));
#endif
    storeAligned<{{ width * size }}>(({{ unit }}*){{ x }}_at(i), unit);
#endif
}
#endif
#endfor

#if binding.lanes == 8
#set is_one_unit = binding.aligned and size == 2
[ForceInline] {{ type }}4[2] {{ x }}_load8(uint i, uint count) {
#if is_one_unit
    let unit = loadAligned<16>((uint4*){{ x }}_at(i));
    return {
        {{ type }}4(unpack_{{ codec }}(unit.x), unpack_{{ codec }}(unit.y)),
        {{ type }}4(unpack_{{ codec }}(unit.z), unpack_{{ codec }}(unit.w)),
    };
#else
    return { {{ x }}_load4(i, count), {{ x }}_load4(i + 4, max(count, 4u) - 4) };
#endif
}

#if type == "float"
[ForceInline] uint4 {{ x }}_load_halves(uint i, uint count) {
#if is_one_unit and codec == "float16"
    return loadAligned<16>((uint4*){{ x }}_at(i));
#else
    return pack_halves({{ x }}_load8(i, count));
#endif
}
#endif

#if binding.writable
[ForceInline] void {{ x }}_store8(uint i, uint count, {{ type }}4 values[2]) {
#if is_one_unit
    storeAligned<16>((uint4*){{ x }}_at(i), uint4(
        pack_{{ codec }}(values[0].xy), pack_{{ codec }}(values[0].zw),
        pack_{{ codec }}(values[1].xy), pack_{{ codec }}(values[1].zw)));
#else
    {{ x }}_store4(i, count, values[0]);
    {{ x }}_store4(i + 4, max(count, 4u) - 4, values[1]);
#endif
}
#endif
#endif

#if binding.atomic
[ForceInline] void {{ x }}_add(uint i, {{ type }} value) {
#if type != "float" or float_atomics
    ((Atomic<{{ type }}>*){{ x }}_at(i))->add(value);
#else
    let cell = (Atomic<uint>*){{ x }}_at(i);
    var seen = cell->load();
    while (true) {
        let found = cell->compareExchange(seen, asuint(asfloat(seen) + value));
        if (found == seen) break;
        seen = found;
    }
#endif
}
#if type != "float"
[ForceInline] void {{ x }}_raise(uint i, uint value) { ((Atomic<uint>*){{ x }}_at(i))->max(value); }
#endif
#endif
#endmacro
