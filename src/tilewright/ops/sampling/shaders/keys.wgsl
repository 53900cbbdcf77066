// Floats as u32 keys of the same order, in which NaN is 0 and both zeros are equal.
//
// A workgroup reads one of a row's SPLITS, and stores its best token as two words.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("largest", "u32", "max") }}

// x is a key, and y its column.
alias Token = vec2u;

const SIGN_BIT = 0x80000000u;
const NAN_KEY = 0u;
const ZERO_KEY = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;
const NO_TOKEN = Token(NAN_KEY, 0xffffffffu);

fn key_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let magnitude = bits & ~SIGN_BIT;
    let key = select(ZERO_KEY + magnitude, ZERO_KEY - magnitude, bits >= SIGN_BIT);
    return select(key, NAN_KEY, magnitude > INFINITY_BITS);
}

fn is_finite(key: u32) -> bool {
    return key > ZERO_KEY - INFINITY_BITS && key < ZERO_KEY + INFINITY_BITS;
}

fn value_of(key: u32) -> f32 {
    return bitcast<f32>(select(key - ZERO_KEY, (ZERO_KEY - key) | SIGN_BIT, key < ZERO_KEY));
}

// Ties go to the lower column.
fn better(a: Token, b: Token) -> Token {
    return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y));
}

// The least column is the largest of their complements, so one kind of reduction serves both.
fn best_in_workgroup(token: Token, thread: u32) -> Token {
    let key = largest(token.x, thread);
    return Token(key, ~largest(select(0u, ~token.y, token.x == key), thread));
}
