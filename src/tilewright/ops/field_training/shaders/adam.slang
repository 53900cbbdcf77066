// m += (1 − β₁)(g − m);  v += (1 − β₂)(g² − v);  w −= rate · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · (decay + m / (√v + ε))
//
// A thread takes four adjacent entries. It reads their gradients, and touches the rest of their state only if one of
// them is to change. 1 − βᵗ comes from a series in t · ln β, where subtraction would cancel.

float4 one_minus_exp(float4 x) {
    let series = -x * (1 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720))))));
    return select(x > -0.25, series, 1 - exp(max(x, -80.0)));
}

void run(uint group, uint thread) {
    let at = 4 * (group * THREADS + thread);
    if (at >= params.count) return;
    let remaining = params.count - at;
    let index = at + uint4(0, 1, 2, 3);
    let given = gradients_load4(at, remaining);
    let size = asuint(given) & 0x7fffffffu;
    let in_matrix = index < params.matrix_count;
    let live = or(size != 0, index < params.sparse_start);
    if (!any(live)) return;
    let changes = and(and(live, size < GRADIENT_LIMIT_BITS), and(index >= params.start, index < params.stop));
    let weight = parameters_load4(at, remaining);
    let first = first_moments_load4(at, remaining);
    let second = second_moments_load4(at, remaining);
    let taken = steps_load4(at, remaining);

    let l2_reg = select(in_matrix, float4(params.l2_reg), float4(params.table_l2_reg));
    var gradient = select(changes, given, float4(0)) + l2_reg * weight;
    if (params.gradient_bound != 0) gradient = clamp(gradient, -params.gradient_bound, params.gradient_bound);
    let new_first = first + params.blend1 * (gradient - first);
    let new_second = second + params.blend2 * (gradient * gradient - second);
    let new_step = min(taken + 1, int(LAST_STEP));
    let time = float4(new_step);
    let correction = sqrt(one_minus_exp(time * params.log_beta2)) / one_minus_exp(time * params.log_beta1);
    let factor = {{ "rate_factor_load(0)" if rate_factor else "1.0" }};
    let rate = select(in_matrix, float4(params.matrix_rate), float4(params.table_rate)) * factor * correction;
    let decay = params.relative_decay * weight + params.absolute_decay * float4(sign(weight));
    var moved = weight - rate * (decay + new_first / (sqrt(new_second) + params.epsilon));
    if (params.bound != 0) moved = clamp(moved, -params.bound, params.bound);

    parameters_store4(at, remaining, select(changes, moved, weight));
    first_moments_store4(at, remaining, select(changes, new_first, first));
    second_moments_store4(at, remaining, select(changes, new_second, second));
    steps_store4(at, remaining, select(changes, new_step, taken));
    gradients_store4(at, remaining, float4(0));
}
