{#
Macros for a matmul that is split among a workgroup's subgroups, by a SubgroupTiling of vulkan.py. A subgroup
holds the tiles (top + i, left + j). Import them `with context`.
#}
#from "tiles.slang" import over with context

{# Runs the caller's code in the subgroups that have a part, and defines `top` and `left` for it. #}
#macro if_active(tiling)
    if ({{ "true" if tiling.active * TRAITS.lanes == THREADS else "subgroup < %d" % tiling.active }}) {
        let top = subgroup / {{ tiling.across }} * {{ tiling.tall }};
        let left = subgroup % {{ tiling.across }} * {{ tiling.wide }};
{{ caller() }}
    }
#endmacro

{# A part may overhang the matmul's edge. There it reads the last tile again, and `each_tile` drops the result. #}
{% macro row_of(tiling) -%}
    {{ "min(top + i, %d)" % (tiling.rows - 1) if tiling.rows % tiling.tall else "(top + i)" }}
{%- endmacro %}
{% macro column_of(tiling) -%}
    {{ "min(left + j, %d)" % (tiling.columns - 1) if tiling.columns % tiling.wide else "(left + j)" }}
{%- endmacro %}

#macro each_tile(tiling)
    {{ over("i", tiling.tall) }} {{ over("j", tiling.wide) }}
    if ({{ "top + i < %d" % tiling.rows if tiling.rows % tiling.tall else "true" }}
        && {{ "left + j < %d" % tiling.columns if tiling.columns % tiling.wide else "true" }})
#endmacro

#macro zeros(name, tiling)
    Sums {{ name }}[{{ tiling.tall }}][{{ tiling.wide }}];
    {{ over("i", tiling.tall) }} {{ over("j", tiling.wide) }} {{ name }}[i][j] = filled_sums(0);
#endmacro
