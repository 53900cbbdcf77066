// Narrow floats as bits, so that no adapter needs shader-f16. WGSL leaves the rounding of its own packing
// functions open, and may assume that no value is infinite or NaN: both are handled here in integers.

const LOWEST = -3.0e38;
const NEGATIVE_INFINITY_BITS = 0xff800000u;

// Eight consecutive values.
alias Floats8 = mat2x4f;

fn mul8(a: Floats8, b: Floats8) -> Floats8 {
    return Floats8(a[0] * b[0], a[1] * b[1]);
}

fn dot8(a: Floats8, b: Floats8) -> f32 {
    return dot(a[0], b[0]) + dot(a[1], b[1]);
}

// sum + a · b, as one chain of eight instructions.
fn add_dot8(sum: f32, a: Floats8, b: Floats8) -> f32 {
    let half = fma(a[0].w, b[0].w, fma(a[0].z, b[0].z, fma(a[0].y, b[0].y, fma(a[0].x, b[0].x, sum))));
    return fma(a[1].w, b[1].w, fma(a[1].z, b[1].z, fma(a[1].y, b[1].y, fma(a[1].x, b[1].x, half))));
}

fn max4(values: vec4f) -> f32 {
    return max(max(values.x, values.y), max(values.z, values.w));
}

fn largest8(values: Floats8) -> f32 {
    return max4(max(abs(values[0]), abs(values[1])));
}

fn splat8(value: f32) -> Floats8 {
    return Floats8(vec4f(value), vec4f(value));
}

fn is_nan(value: f32) -> bool {
    return (bitcast<u32>(value) & 0x7fffffffu) > 0x7f800000u;
}

// With fast math, NaN may compare equal to anything.
fn is_zero(value: f32) -> bool {
    return (bitcast<u32>(value) & 0x7fffffffu) == 0u;
}

// For a NaN that goes on into arithmetic, where fast math may drop one that it can see. The grid's height is 1 to 2^22.
fn hidden_nan_bits() -> u32 {
    return 0u - params.grid_y;
}

fn unpack_bfloat16(word: u32) -> vec2f {
    return bitcast<vec2f>(vec2u(word << 16u, word & 0xffff0000u));
}

fn unpack_float16(word: u32) -> vec2f {
    return unpack2x16float(word);
}

fn unpack_raw(word: u32) -> vec2u {
    return vec2u(word & 0xffffu, word >> 16u);
}

fn pack_raw(halves: vec2u) -> u32 {
    return halves.x | (halves.y << 16u);
}

fn pack_bfloat16(pair: vec2f) -> u32 {
    let bits = bitcast<vec2u>(pair);
    let nearest = (bits + 0x7fffu + ((bits >> vec2u(16u)) & vec2u(1u))) >> vec2u(16u);
    return pack_raw(select(nearest, vec2u(0x7fc0u), (bits & vec2u(0x7fffffffu)) > vec2u(0x7f800000u)));
}

fn pack_float16(pair: vec2f) -> u32 {
    let bits = bitcast<vec2u>(pair);
    let magnitude = bits & vec2u(0x7fffffffu);
    let normal = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> vec2u(13u)) & vec2u(1u))) >> vec2u(13u);
    // Adding 1/2 rounds to a multiple of 2^-24.
    let subnormal = bitcast<vec2u>(bitcast<vec2f>(magnitude) + 0.5) - 0x3f000000u;
    let finite = select(min(normal, vec2u(0x7c00u)), subnormal, magnitude < vec2u(0x38800000u));
    let sign_bit = (bits >> vec2u(16u)) & vec2u(0x8000u);
    return pack_raw(sign_bit | select(finite, vec2u(0x7e00u), magnitude > vec2u(0x7f800000u)));
}

// Eight values as float16, for a matmul: they must be in range, and the rounding is the driver's.
fn operand_bits(values: Floats8) -> vec4u {
    return vec4u(pack2x16float(values[0].xy), pack2x16float(values[0].zw), pack2x16float(values[1].xy), pack2x16float(values[1].zw));
}

fn unpack_bytes(word: u32) -> vec4u {
    return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu);
}

fn pack_bytes(bytes: vec4u) -> u32 {
    return bytes.x | (bytes.y << 8u) | (bytes.z << 16u) | (bytes.w << 24u);
}

fn unpack_e4m3(word: u32) -> vec4f {
    // The even bytes and the odd, as float16 that is 256 times too small. Only NaN carries into the exponent's top bit.
    let bytes = vec2u(word << 8u, word);
    let magnitude = (bytes >> vec2u(1u)) & vec2u(0x3f803f80u);
    let halves = magnitude | ((magnitude + 0x00800080u) & vec2u(0x40004000u)) | (bytes & vec2u(0x80008000u));
    return vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y)).xzyw * 256.0;
}

// NaN past 448.
fn pack_e4m3(values: vec4f) -> u32 {
    let bits = bitcast<vec4u>(values);
    let magnitude = bits & vec4u(0x7fffffffu);
    let normal = (magnitude - 0x3c000000u + 0x7ffffu + ((magnitude >> vec4u(20u)) & vec4u(1u))) >> vec4u(20u);
    let subnormal = vec4u(round(bitcast<vec4f>(min(magnitude, vec4u(0x3c800000u))) * 512.0));
    let finite = select(normal, subnormal, magnitude < vec4u(0x3c800000u));
    let sign_bit = (bits >> vec4u(24u)) & vec4u(0x80u);
    return pack_bytes(sign_bit | select(finite, vec4u(0x7fu), magnitude > vec4u(0x43e00000u)));
}

// The power of 2 that takes `largest` to between 2^14 and 2^15, where float16 has the most room below it.
fn float16_scale(largest: f32) -> f32 {
    return bitcast<f32>((268u - max((bitcast<u32>(largest) >> 23u) & 0xffu, 15u)) << 23u);
}

fn inverse_power_of_two(power: f32) -> f32 {
    return bitcast<f32>(0x7f000000u - bitcast<u32>(power));
}
