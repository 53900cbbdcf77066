{#
The bindings and accessors of one operand `x`. Indices count elements from the array's start. A value is an f32 for
every float dtype, an i32 for int32, or the bits in a u32 for a raw operand.

  x_load(i)                            always
  x_store(i, value)                    if x is written and its lanes are 1
  x_load4(i, count), x_store4(...)     if its lanes are 4 or 8: a vec4
  x_load8(i, count), x_store8(...)     if its lanes are 8: a Floats8, or two vec4 for integers
  x_decode8(x_fetch8(i, count))        x_load8 in two steps, so that many loads can be in flight in few registers: an x_Fetched
  x_put8(i, count, x_encode8(values))  x_store8 in two steps, so that several operands can share the rounding
  x_raise(i, value)                    if x is an atomic int32: the maximum of the element and a u32, neither negative
  x_add(i, value)                      if x is an atomic float32, which with float atomics has no x_store

`count` is how many elements remain in the row, at least 1. Lanes past it load as 0 and are not stored. An aligned
operand moves whole units of 8 or 16 bytes; any other moves words, and its 16-bit stores are atomic, because a
neighbour may own the other half. An aligned 16-bit operand with 8 lanes has no x_store4. An fp8 operand is
like a 16-bit one, with units of 4 or 8 bytes. With a `host`, x is only read, as words of that operand's binding.
#}
#macro accessors(binding, slot, float_atomics, host=none)
#set x = binding.name
#set is_half = binding.dtype in ("float16", "bfloat16")
#set is_byte = binding.dtype == "float8_e4m3fn"
#set type = "u32" if binding.raw else "i32" if binding.dtype == "int32" else "f32"
#set codec = ("bytes" if binding.raw else "e4m3") if is_byte else "raw" if binding.raw else binding.dtype
#set words = 1 if not binding.aligned else binding.lanes // 4 if is_byte else 2 if is_half and binding.lanes == 4 else 4
#set unit = "u32" if words == 1 else "vec%du" % words
#set per_unit = words * (4 if is_byte else 2 if is_half else 1)
#set is_atomic = binding.atomic or (binding.writable and (is_half or is_byte) and not binding.aligned)
#set cell = "f32" if binding.atomic and type == "f32" and float_atomics else "u32"
#set eight = "Floats8" if type == "f32" else "array<vec4<%s>, 2>" % type
#set segment_units = binding.segment_bytes // (4 * words)

#for segment in range(0 if host else binding.segments)
@group(0) @binding({{ slot + segment }})
var<storage, {{ "read_write" if binding.writable else "read" }}> {{ x }}_{{ segment }}: array<{{ "atomic<%s>" % cell if is_atomic else unit }}>;
#endfor

#macro in_its_segment()
#if binding.segments == 1
    {{ caller(x ~ "_0[at]") }}
#else
    switch at / {{ segment_units }}u {
#for segment in range(binding.segments)
        {{ "default" if loop.last else "case %du" % segment }}: { {{ caller("%s_%d[at %% %du]" % (x, segment, segment_units)) }} }
#endfor
    }
#endif
#endmacro

fn {{ x }}_unit(at: u32) -> {{ unit }} {
#if host
    return {{ unit }}({% for word in range(words) %}{{ host }}_unit({{ words }}u * at + {{ word }}u), {% endfor %});
#else
#call(place) in_its_segment()
    return {{ "bitcast<u32>(atomicLoad(&%s))" % place if is_atomic else place }};
#endcall
#endif
}

fn {{ x }}_load(index: u32) -> {{ type }} {
    let i = params.{{ x }}_base + index;
    let word = {{ x }}_unit(i / {{ per_unit }}u){{ "[i %% %du / %du]" % (per_unit, per_unit // words) if words > 1 }};
#if is_half
    let pair = unpack_{{ codec }}(word);
    return select(pair.x, pair.y, i % 2u == 1u);
#elif is_byte
    return unpack_{{ codec }}(word >> (i % 4u * 8u)).x;
#else
    return bitcast<{{ type }}>(word);
#endif
}

#if binding.lanes >= 4
fn {{ x }}_load4(index: u32, count: u32) -> vec4<{{ type }}> {
#if not binding.aligned
    var values = vec4<{{ type }}>();
{# Unrolled, since FXC cannot store to a vector at a run-time index. #}
#for lane in range(4)
    if {{ lane }}u < count { values[{{ lane }}] = {{ x }}_load(index + {{ lane }}u); }
#endfor
    return values;
#else
    let i = params.{{ x }}_base + index;
    let unit = {{ x }}_unit(i / {{ per_unit }}u);
#if is_half
    let pairs = {{ "select(unit.xy, unit.zw, i % 8u == 4u)" if words == 4 else "unit" }};
    return vec4(unpack_{{ codec }}(pairs.x), unpack_{{ codec }}(pairs.y));
#elif is_byte
    return unpack_{{ codec }}({{ "select(unit.x, unit.y, i % 8u == 4u)" if words == 2 else "unit" }});
#else
    return bitcast<vec4<{{ type }}>>(unit);
#endif
#endif
}
#endif

#if binding.lanes == 8
#set fetched = x ~ "_Fetched"
alias {{ fetched }} = {{ unit if per_unit == 8 else eight }};

fn {{ x }}_fetch8(index: u32, count: u32) -> {{ fetched }} {
#if per_unit == 8
    return {{ x }}_unit((params.{{ x }}_base + index) / 8u);
#else
    return {{ eight }}({{ x }}_load4(index, count), {{ x }}_load4(index + 4u, max(count, 4u) - 4u));
#endif
}

fn {{ x }}_decode8(fetched: {{ fetched }}) -> {{ eight }} {
#if per_unit == 8 and is_byte
    return {{ eight }}(unpack_{{ codec }}(fetched.x), unpack_{{ codec }}(fetched.y));
#elif per_unit == 8
    return {{ eight }}(
        vec4(unpack_{{ codec }}(fetched.x), unpack_{{ codec }}(fetched.y)),
        vec4(unpack_{{ codec }}(fetched.z), unpack_{{ codec }}(fetched.w)),
    );
#else
    return fetched;
#endif
}

fn {{ x }}_load8(index: u32, count: u32) -> {{ eight }} {
    return {{ x }}_decode8({{ x }}_fetch8(index, count));
}
#endif

#if binding.writable
#if binding.atomic and cell == "u32"
fn {{ x }}_store(index: u32, value: {{ type }}) {
    let at = params.{{ x }}_base + index;
#call(place) in_its_segment()
    atomicStore(&{{ place }}, bitcast<u32>(value));
#endcall
}
#endif

#if binding.atomic and type == "f32"
fn {{ x }}_add(index: u32, value: f32) {
    let at = params.{{ x }}_base + index;
#call(place) in_its_segment()
#if cell == "f32"
    atomicAdd(&{{ place }}, value);
#else
    // Takes the value out, and puts the sum back. Whatever another thread has put there meanwhile is carried on with,
    // so a round merges many values. A compare-and-swap has one winner a round, and can take hundreds of times as long.
    var carried = value;
    while !is_zero(carried) {
        carried += bitcast<f32>(atomicExchange(&{{ place }}, 0u));
        carried = bitcast<f32>(atomicExchange(&{{ place }}, bitcast<u32>(carried)));
    }
#endif
#endcall
}
#elif binding.atomic
fn {{ x }}_raise(index: u32, value: u32) {
    let at = params.{{ x }}_base + index;
#call(place) in_its_segment()
    atomicMax(&{{ place }}, value);
#endcall
}
#elif is_atomic and is_byte
fn {{ x }}_store(index: u32, value: {{ type }}) {
    let i = params.{{ x }}_base + index;
    let at = i / 4u;
    let byte_mask = 0xffu << (i % 4u * 8u);
#call(place) in_its_segment()
    atomicAnd(&{{ place }}, ~byte_mask);
    atomicOr(&{{ place }}, pack_{{ codec }}(vec4(value)) & byte_mask);
#endcall
}
#elif is_atomic
fn {{ x }}_store(index: u32, value: {{ type }}) {
    let i = params.{{ x }}_base + index;
    let at = i / 2u;
    let half_mask = 0xffffu << (i % 2u * 16u);
#call(place) in_its_segment()
    atomicAnd(&{{ place }}, ~half_mask);
    atomicOr(&{{ place }}, pack_{{ codec }}(vec2(value)) & half_mask);
#endcall
}
#else
fn {{ x }}_set_unit(at: u32, unit: {{ unit }}) {
#call(place) in_its_segment()
    {{ place }} = unit;
#endcall
}
#if not binding.aligned
fn {{ x }}_store(index: u32, value: {{ type }}) {
    {{ x }}_set_unit(params.{{ x }}_base + index, bitcast<u32>(value));
}
#endif
#endif

#if binding.lanes >= 4 and per_unit != 8
fn {{ x }}_store4(index: u32, count: u32, values: vec4<{{ type }}>) {
#if not binding.aligned
    for (var lane = 0u; lane < 4u; lane++) {
        if lane < count { {{ x }}_store(index + lane, values[lane]); }
    }
#elif is_byte
    {{ x }}_set_unit((params.{{ x }}_base + index) / 4u, pack_{{ codec }}(values));
#elif is_half
    {{ x }}_set_unit((params.{{ x }}_base + index) / 4u, vec2u(pack_{{ codec }}(values.xy), pack_{{ codec }}(values.zw)));
#else
    {{ x }}_set_unit((params.{{ x }}_base + index) / 4u, bitcast<vec4u>(values));
#endif
}
#endif

#if binding.lanes == 8
fn {{ x }}_encode8(values: {{ eight }}) -> {{ x }}_Fetched {
#if per_unit == 8 and is_byte
    return vec2u(pack_{{ codec }}(values[0]), pack_{{ codec }}(values[1]));
#elif per_unit == 8
    return vec4u(pack_{{ codec }}(values[0].xy), pack_{{ codec }}(values[0].zw), pack_{{ codec }}(values[1].xy), pack_{{ codec }}(values[1].zw));
#else
    return values;
#endif
}

fn {{ x }}_put8(index: u32, count: u32, encoded: {{ x }}_Fetched) {
#if per_unit == 8
    {{ x }}_set_unit((params.{{ x }}_base + index) / 8u, encoded);
#else
    {{ x }}_store4(index, count, encoded[0]);
    {{ x }}_store4(index + 4u, max(count, 4u) - 4u, encoded[1]);
#endif
}

fn {{ x }}_store8(index: u32, count: u32, values: {{ eight }}) {
    {{ x }}_put8(index, count, {{ x }}_encode8(values));
}
#endif
#endif
#endmacro
