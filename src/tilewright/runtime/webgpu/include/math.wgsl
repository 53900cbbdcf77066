// Functions whose built-in forms are missing, or too loose: WGSL's sine may be off by 2^-11, and more outside ±π;
// Metal's tanh fails from about 44 up.

fn stable_tanh(x: f32) -> f32 {
    let s = x * x;
    let series = x + x * s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    let decay = exp(-2.0 * min(abs(x), 20.0));
    let far = sign(x) * (1.0 - decay) / (1.0 + decay);
    return select(select(far, series, abs(x) < 0.25), x, is_nan(x));
}

fn sigmoid(x: f32) -> f32 {
    let decay = exp(-abs(x));
    return select(1.0, decay, x < 0.0) / (1.0 + decay);
}

// Abramowitz and Stegun 7.1.26: the tail 1 - erf(|x|), within 1.5e-7.
fn erf_tail(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return series * exp(-x * x);
}

// |x| / 2π modulo 1, in units of 2^-32, for |x| of 1/2 or more. In integers, which no compiler may reorder.
fn turns_of(x: f32) -> u32 {
    var inverse_tau = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let bits = bitcast<u32>(x);
    let mantissa = (bits & 0x7fffffu) | 0x800000u;
    // Higher bits of 1 / 2π than these 64 contribute only whole turns.
    let first_bit = max((bits >> 23u) & 0xffu, 118u) - 118u;
    let word = first_bit / 32u;
    let shift = first_bit % 32u;
    let high = (inverse_tau[word] << shift) | ((inverse_tau[word + 1u] >> 1u) >> (31u - shift));
    let low = (inverse_tau[word + 1u] << shift) | ((inverse_tau[word + 2u] >> 1u) >> (31u - shift));
    return mantissa * high + u32(f32(mantissa) * f32(low) * (1.0 / 4294967296.0));
}

// (sin x, cos x), within about 1e-7 for any finite x.
fn sin_cos(x: f32) -> vec2f {
    let turns = turns_of(x);
    let is_small = abs(x) < 0.75;
    let quadrant = select((turns + 0x20000000u) >> 30u, 0u, is_small);
    let r = select(f32(bitcast<i32>(turns << 2u)) * (1.5707963267948966 / 4294967296.0), abs(x), is_small);
    let s = r * r;
    let sine = r + r * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0))));
    let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s / 3628800.0))));
    let turned = select(vec2f(sine, cosine), vec2f(cosine, -sine), quadrant % 2u == 1u);
    let result = select(turned, -turned, quadrant >= 2u) * vec2f(select(1.0, -1.0, x < 0.0), 1.0);
    return select(result, vec2f(x), is_nan(x));
}
