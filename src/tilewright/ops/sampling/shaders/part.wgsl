{#
Runs its body for each `column` and `key` that a thread takes in its workgroup's part of a row, which is SPAN wide.
#}
#macro each_key()
    let part_end = min((group % PARTS + 1u) * SPAN, VOCAB);
    for (var start = group % PARTS * SPAN + 4u * thread; start < part_end; start += 4u * THREADS) {
        let values = logits_load4(group / PARTS * VOCAB + start, VOCAB - start);
#for lane in range(4)
        if start + {{ lane }}u < VOCAB {
            let column = start + {{ lane }}u;
            let key = key_of(values[{{ lane }}]);
            {{ caller() }}
        }
#endfor
    }
#endmacro
