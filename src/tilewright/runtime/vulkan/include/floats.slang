// Floats to and from their bits, so that an operand's accessors are written once for every dtype.

// Eight consecutive values.
typealias Floats8 = float4[2];

bool is_nan(float value) { return (asuint(value) & 0x7fffffffu) > 0x7f800000u; }
bool is_finite(float value) { return (asuint(value) & 0x7fffffffu) < 0x7f800000u; }

float2 unpack_float16(uint word) { return float2(bit_cast<half2>(word)); }
float2 unpack_bfloat16(uint word) { return asfloat(uint2(word << 16, word & 0xffff0000u)); }
uint2 unpack_raw(uint word) { return uint2(word & 0xffffu, word >> 16); }

uint pack_raw(uint2 halves) { return halves.x | (halves.y << 16); }
uint pack_float16(float2 pair) { return bit_cast<uint>(half2(pair)); }

uint pack_bfloat16(float2 pair) {
    let bits = asuint(pair);
    let nearest = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return pack_raw(select((bits & 0x7fffffffu) > 0x7f800000u, uint2(0x7fc0u), nearest));
}

uint4 pack_halves(Floats8 values) {
    return uint4(
        pack_float16(values[0].xy), pack_float16(values[0].zw), pack_float16(values[1].xy), pack_float16(values[1].zw));
}

Floats8 unpack_halves(uint4 unit) {
    return {
        float4(unpack_float16(unit.x), unpack_float16(unit.y)), float4(unpack_float16(unit.z), unpack_float16(unit.w)),
    };
}
