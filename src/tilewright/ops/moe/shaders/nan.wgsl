// As bits, since a driver may assume that no float is NaN.
fn nan_if(is_bad: bool, values: vec4f) -> vec4f {
    return bitcast<vec4f>(select(bitcast<vec4u>(values), vec4u(hidden_nan_bits()), is_bad));
}
