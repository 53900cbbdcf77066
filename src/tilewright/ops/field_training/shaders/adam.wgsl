// m += (1 − β₁)(g − m);  v += (1 − β₂)(g² − v);  w −= rate · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · (decay + m / (√v + ε))
//
// A thread takes four adjacent entries. It reads their gradients, and touches the rest of their state only if one of
// them is to change. 1 − βᵗ comes from a series in t · ln β, where subtraction would cancel.

fn one_minus_exp(x: vec4f) -> vec4f {
    let near = max(x, vec4f(-0.25));
    let tail = 1.0 / 24.0 + near * (1.0 / 120.0 + near * (1.0 / 720.0));
    let series = -near * (1.0 + near * (0.5 + near * (1.0 / 6.0 + near * tail)));
    return select(1.0 - exp(max(x, vec4f(-80.0))), series, x > vec4f(-0.25));
}

fn run(group: u32, thread: u32) {
    let at = 4u * (group * THREADS + thread);
    if at >= params.count {
        return;
    }
    let remaining = params.count - at;
    let index = at + vec4u(0u, 1u, 2u, 3u);
    let given = gradients_load4(at, remaining);
    let size = bitcast<vec4u>(given) & vec4u(0x7fffffffu);
    let in_matrix = index < vec4u(params.matrix_count);
    let live = (size != vec4u()) | (index < vec4u(params.sparse_start));
    if !any(live) {
        return;
    }
    let in_range = (index >= vec4u(params.start)) & (index < vec4u(params.stop));
    let changes = live & in_range & (size < vec4u(GRADIENT_LIMIT_BITS));
    let weight = parameters_load4(at, remaining);
    let first = first_moments_load4(at, remaining);
    let second = second_moments_load4(at, remaining);
    let taken = steps_load4(at, remaining);

    let l2_reg = select(vec4f(params.table_l2_reg), vec4f(params.l2_reg), in_matrix);
    var gradient = select(vec4f(), given, changes) + l2_reg * weight;
    if params.gradient_bound != 0.0 {
        gradient = clamp(gradient, vec4f(-params.gradient_bound), vec4f(params.gradient_bound));
    }
    let new_first = first + params.blend1 * (gradient - first);
    let new_second = second + params.blend2 * (gradient * gradient - second);
    let new_step = min(taken + 1, vec4i(i32(LAST_STEP)));
    let time = vec4f(new_step);
    let correction = sqrt(one_minus_exp(time * params.log_beta2)) / one_minus_exp(time * params.log_beta1);
    let factor = {{ "rate_factor_load(0u)" if rate_factor else "1.0" }};
    let rate = select(vec4f(params.table_rate), vec4f(params.matrix_rate), in_matrix) * factor * correction;
    let decay = params.relative_decay * weight + params.absolute_decay * sign(weight);
    var moved = weight - rate * (decay + new_first / (sqrt(new_second) + params.epsilon));
    if params.bound != 0.0 {
        moved = clamp(moved, vec4f(-params.bound), vec4f(params.bound));
    }

    parameters_store4(at, remaining, select(weight, moved, changes));
    first_moments_store4(at, remaining, select(first, new_first, changes));
    second_moments_store4(at, remaining, select(second, new_second, changes));
    steps_store4(at, remaining, select(taken, new_step, changes));
    gradients_store4(at, remaining, vec4f());
}
