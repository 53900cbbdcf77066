{#
Tensor cores, as tiles of 16 × 16 that a subgroup holds, each made of the adapter's own. This file has every matrix call.

A launch with the constant MATRIX (`Traits.matrix`) has THREADS / LANES whole subgroups, and thread t is in subgroup
t / LANES. It may use f16. Write `#import "matrices.wgsl" as mma with context`, and `{{ mma.definitions() }}` once:

  Left, Right                        float16 operands, with rows of M and columns of N
  Sums                               float32 results; Sums() is zeros
  multiply_add(left, right, sums)    left · right + sums
  scale_sums(sums, factor)           the factor is the same in the whole subgroup

A tile loads from and stores to an `array<vec4u>`, named by `array`. `at` and `stride` count its elements, each of
which is 8 halves or 4 floats, and are the same in the whole subgroup. A row, or with `transposed` a column, is
contiguous. An odd stride avoids bank conflicts. Which lane holds which value is unknown, so only memory can tell.
Tint guards each load and store whose `at` is not a constant, so index an array of arrays, as in `"slabs[i]"`.
The guards cost registers, and up to a third of a GEMM's speed.
Mesa's software driver compiles in a time that grows steeply with the count of these calls: give it only a few.
#}
#set ROWS, COLUMNS, STEPS = 16 // MATRIX.m, 16 // MATRIX.n, 16 // MATRIX.k

#macro _type(name, kind, rows, columns, down, across)
alias {{ name }}Piece = subgroup_matrix_{{ kind }}<{{ "f32" if kind == "result" else "f16" }}, {{ columns }}, {{ rows }}>;
#if MATRIX[:3] == (16, 16, 16)
alias {{ name }} = {{ name }}Piece;
#else
struct {{ name }} { {% for row in range(down) %}{% for column in range(across) %}at{{ row }}{{ column }}: {{ name }}Piece, {% endfor %}{% endfor %}}
#endif
#endmacro

#macro _piece(tile, row, column)
{{ tile }}{{ ".at%d%d" % (row, column) if MATRIX[:3] != (16, 16, 16) }}
{%- endmacro %}

{# A tile, from `caller(row, column)` for each of its pieces. #}
#macro _pieces(name, down, across)
{{ name if MATRIX[:3] != (16, 16, 16) }}({% for index in range(down * across) %}{{ caller(index // across, index % across) | trim }}{{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}

#macro _place(at, stride, row, column, per_element, transposed)
({{ at }}) + {{ (column if transposed else row) * stride + (row if transposed else column) // per_element }}u
{%- endmacro %}

#macro _load(name, array, at, stride, rows, columns, transposed)
{% call(row, column) _pieces(name, 16 // rows, 16 // columns) -%}
subgroupMatrixLoad<{{ name }}Piece, {{ "col_major" if transposed else "row_major" }}>(&{{ array }}, {{ _place(at, stride, row * rows, column * columns, 4 if name == "Sums" else 8, transposed) }}, {{ stride }}u)
{%- endcall %}
{%- endmacro %}

#macro load_left(array, at, stride, transposed=false)
{{ _load("Left", array, at, stride, MATRIX.m, MATRIX.k, transposed) }}
{%- endmacro %}

#macro load_right(array, at, stride, transposed=false)
{{ _load("Right", array, at, stride, MATRIX.k, MATRIX.n, transposed) }}
{%- endmacro %}

#macro load_sums(array, at, stride, transposed=false)
{{ _load("Sums", array, at, stride, MATRIX.m, MATRIX.n, transposed) }}
{%- endmacro %}

#macro store_sums(array, at, stride, sums, transposed=false)
#for row in range(ROWS)
#for column in range(COLUMNS)
subgroupMatrixStore<{{ "col_major" if transposed else "row_major" }}>(&{{ array }}, {{ _place(at, stride, row * MATRIX.m, column * MATRIX.n, 4, transposed) }}, {{ _piece(sums, row, column) }}, {{ stride }}u);
#endfor
#endfor
#endmacro

{# A loop over tiles in an array. A GPU needs the constant UNROLLED. Without it, the bound is one that no driver can see.
   The caller may take the index as a number, which is none in a loop. #}
#macro each(index, count)
#if UNROLLED or count == 1
#for value in range(count)
    { const {{ index }} = {{ value }}u;
{{ caller(value) if caller.arguments else caller() }} }
#endfor
#else
    for (var {{ index }} = 0u; {{ index }} < min({{ count }}u, params.grid_y * {{ count }}u); {{ index }}++) {
{{ caller(none) if caller.arguments else caller() }} }
#endif
#endmacro

{# With UNROLLED, a branch for each of `count` subgroups, in which `index` is a constant, so that no guard is needed. #}
#macro by_subgroup(index, count, subgroup)
#if UNROLLED
    switch {{ subgroup }} {
#for value in range(count)
    {{ "default" if loop.last else "case %du" % value }}: { const {{ index }} = {{ value }}u;
{{ caller() }} }
#endfor
    }
#else
    { let {{ index }} = {{ subgroup }};
{{ caller() }} }
#endif
#endmacro

#macro definitions()
{{ _type("Left", "left", MATRIX.m, MATRIX.k, ROWS, STEPS) }}
{{ _type("Right", "right", MATRIX.k, MATRIX.n, STEPS, COLUMNS) }}
{{ _type("Sums", "result", MATRIX.m, MATRIX.n, ROWS, COLUMNS) }}

fn multiply_add(left: Left, right: Right, sums: Sums) -> Sums {
    var total = sums;
#for step in range(STEPS)
#for index in range(ROWS * COLUMNS)
#set row, column = index // COLUMNS, index % COLUMNS
#set piece = _piece("total", row, column)
    {{ piece }} = subgroupMatrixMultiplyAccumulate({{ _piece("left", row, step) }}, {{ _piece("right", step, column) }}, {{ piece }});
#endfor
#endfor
    return total;
}

fn scale_sums(sums: Sums, factor: f32) -> Sums {
    return {% call(row, column) _pieces("Sums", ROWS, COLUMNS) %}subgroupMatrixScalarMultiply({{ _piece("sums", row, column) }}, factor){% endcall %};
}
#endmacro
