// (sin, cos) of an angle in turns, within about 1e-7. The built-in sine may be off by 2^-11.
float2 sin_cos_of_turns(float turns) {
    let quarters = 4.0 * (turns - round(turns));
    let quadrant = int(round(quarters)) & 3;
    let r = (quarters - round(quarters)) * 1.5707963267948966;
    let s = r * r;
    let sine = r + r * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0))));
    let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s / 3628800.0))));
    let turned = quadrant % 2 == 1 ? float2(cosine, -sine) : float2(sine, cosine);
    return quadrant >= 2 ? -turned : turned;
}
