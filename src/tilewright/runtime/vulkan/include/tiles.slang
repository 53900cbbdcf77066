{#
Macros over the tiles of matrices.slang. Import them `with context`.
#}

{# A loop over tiles. A GPU keeps them in registers only if it is unrolled, which a CPU driver is slow to compile.
   [ForceUnroll] in its place makes the MLP's backward kernel about twenty times slower to compile. #}
#macro over(index, count)
{{ "[unroll]" if TRAITS.is_gpu or count == 1 else "[loop]" }}
for (uint {{ index }} = 0; {{ index }} < {{ count }}; {{ index }}++)
#endmacro

{# The caller's statement for each element of a Sums that this lane holds. `tile{{ element }}` is that element. #}
#macro each_element()
#for row in range(0, TRAITS.tile, TRAITS.matrix[0])
#for column in range(0, TRAITS.tile, TRAITS.matrix[1])
    {{ "[unroll]" if TRAITS.is_gpu else "[loop]" }} for (int element = 0; element < SumsPart.GetLength(); element++) {
        {{ caller(".part_%d_%d[element]" % (row, column)) | trim }}
    }
#endfor
#endfor
#endmacro

{# Defines `Sums name(Sums a)`, or with a second argument `b`: the formula, of floats, for each element. #}
#macro elementwise(name, formula, arguments=("a",))
[ForceInline] Sums {{ name }}(Sums a_tile{{ ", Sums b_tile" if "b" in arguments }}) {
    var result = a_tile;
#call(element) each_element()
#for argument in arguments
        let {{ argument }} = {{ argument }}_tile{{ element }};
#endfor
        result{{ element }} = {{ formula }};
#endcall
    return result;
}
#endmacro

{# sums[i][j] += left × right for i < tall, j < wide and k < k_tiles. `left` is code in i and k, `right` in j and k. #}
#macro matmul(sums, tall, wide, k_tiles, left, right)
    {{ over("k", k_tiles) }} {
        Left lefts[{{ tall }}];
        {{ over("i", tall) }} lefts[i] = {{ left }};
        {{ over("j", wide) }} {
            let right = {{ right }};
            {{ over("i", tall) }} multiply_add({{ sums }}[i][j], lefts[i], right);
        }
    }
#endmacro

{#
For an operand x that is a matrix of rows × columns, the tile whose corner is (row, column):

  x_load_tile(row, column, rows, columns)          0 outside the matrix
  x_store_tile(tile, row, column, rows, columns)   if x is written
  x_add_tile(tile, row, column, rows, columns)     if x is atomic

A tile that lies inside an aligned operand of 8 lanes moves whole; any other goes an element at a time.
#}
#macro tile_accessors(binding)
#set x = binding.name
#set whole = binding.aligned and binding.lanes == 8 and {"float32": "float", "float16": "half"}.get(binding.dtype)
#set verb = "add" if binding.atomic else "store" if binding.writable else "load"
[ForceInline] {{ "Sums" if verb == "load" else "void" }} {{ x }}_{{ verb }}_tile(
    {{ "Sums tile, " if verb != "load" }}uint row, uint column, uint rows, uint columns
) {
#if whole and verb != "add"
    if (row + TILE <= rows && column + TILE <= columns) {
        let corner = ({{ whole }}*){{ x }}_at(row * columns + column);
        return {{ verb }}_sums({{ "tile, " if verb == "store" }}corner, columns);
    }
#endif
#if verb == "load"
    var tile = filled_sums(0);
#endif
    let own = own_places();
#call(element) each_element()
        let place = uint2(row + uint(own{{ element }}) / TILE, column + uint(own{{ element }}) % TILE);
        if (place.x < rows && place.y < columns) {
#if verb == "load"
            tile{{ element }} = {{ x }}_load(place.x * columns + place.y);
#else
            {{ x }}_{{ verb }}(place.x * columns + place.y, tile{{ element }});
#endif
        }
#endcall
#if verb == "load"
    return tile;
#endif
}
#endmacro
