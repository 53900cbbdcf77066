{#
Macros for a product that a workgroup's subgroups divide between them, as a Share of vulkan_plans.py says. A subgroup
holds the tiles (top + i, left + j). Import them `with context`.
#}
#from "tiles.slang" import over with context

{# Runs the caller's code in the subgroups that have a part, and defines `top` and `left` for it. #}
#macro in_share(share)
    if ({{ "true" if share.takers * TRAITS.lanes == THREADS else "subgroup < %d" % share.takers }}) {
        let top = subgroup / {{ share.across }} * {{ share.tall }};
        let left = subgroup % {{ share.across }} * {{ share.wide }};
{{ caller() }}
    }
#endmacro

{# A part may overhang the product's edge. There it reads the last tile again, and `each_tile` drops the result. #}
{% macro row_of(share) -%}
    {{ "min(top + i, %d)" % (share.rows - 1) if share.rows % share.tall else "(top + i)" }}
{%- endmacro %}
{% macro column_of(share) -%}
    {{ "min(left + j, %d)" % (share.columns - 1) if share.columns % share.wide else "(left + j)" }}
{%- endmacro %}

#macro each_tile(share)
    {{ over("i", share.tall) }} {{ over("j", share.wide) }}
    if ({{ "top + i < %d" % share.rows if share.rows % share.tall else "true" }}
        && {{ "left + j < %d" % share.columns if share.columns % share.wide else "true" }})
#endmacro

#macro zeros(name, share)
    Sums {{ name }}[{{ share.tall }}][{{ share.wide }}];
    {{ over("i", share.tall) }} {{ over("j", share.wide) }} {{ name }}[i][j] = filled_sums(0);
#endmacro
