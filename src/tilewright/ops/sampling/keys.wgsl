// Floats as u32 keys of the same order, in which NaN is 0 and both zeros are equal.
//
// A candidate is a key and a column. A row has PARTS of them, one from each workgroup that read a part of it.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("largest", "u32", "max") }}

const ZERO_KEY = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;
const NO_CANDIDATE = vec2u(0u, 0xffffffffu);

fn key_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let magnitude = bits & 0x7fffffffu;
    return select(select(ZERO_KEY + magnitude, ZERO_KEY - magnitude, bits >= ZERO_KEY), 0u, magnitude > INFINITY_BITS);
}

// Ties go to the lower column.
fn better(a: vec2u, b: vec2u) -> vec2u {
    return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y));
}

fn best_in_workgroup(candidate: vec2u, thread: u32) -> vec2u {
    let key = largest(candidate.x, thread);
    return vec2u(key, ~largest(select(0u, ~candidate.y, candidate.x == key), thread));
}
