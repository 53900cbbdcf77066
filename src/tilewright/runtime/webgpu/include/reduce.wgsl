{#
Defines `fn name(value: type, thread: u32) -> type`, the "sum", "max" or "min" of `value` over the workgroup. Every
thread must call it, and every thread gets the result. `type` is f32, u32 or a vector of them. THREADS is a power of
two. Import it `with context`.

The subgroup form counts the lanes that really run, and assumes nothing of their number or of which threads they
are: drivers misreport both.
#}
#macro workgroup_reduce(name, type, operation)
#set collective = {"sum": "subgroupAdd", "max": "subgroupMax", "min": "subgroupMin"}[operation]
#set combine = "(%s + %s)" if operation == "sum" else operation ~ "(%s, %s)"
var<workgroup> {{ name }}_partials: array<{{ type }}, THREADS>;

fn {{ name }}(value: {{ type }}, thread: u32) -> {{ type }} {
#if SUBGROUPS
    let rank = subgroupExclusiveAdd(1u);
    let lanes = subgroupAdd(1u);
    let own = {{ collective }}(value);
#if operation == "sum"
    {{ name }}_partials[thread] = select({{ type }}(), own, rank == 0u);
#else
    {{ name }}_partials[thread] = own;
#endif
    workgroupBarrier();
    var total = {{ name }}_partials[rank];
    for (var other = rank + lanes; other < THREADS; other += lanes) {
        total = {{ combine % ("total", name ~ "_partials[other]") }};
    }
    workgroupBarrier();
    return {{ collective }}(total);
#else
    {{ name }}_partials[thread] = value;
    workgroupBarrier();
    for (var half_span = THREADS / 2u; half_span > 0u; half_span /= 2u) {
        if thread < half_span {
            {{ name }}_partials[thread] = {{ combine % (name ~ "_partials[thread]", name ~ "_partials[thread + half_span]") }};
        }
        workgroupBarrier();
    }
    let total = {{ name }}_partials[0];
    workgroupBarrier();
    return total;
#endif
}
#endmacro
