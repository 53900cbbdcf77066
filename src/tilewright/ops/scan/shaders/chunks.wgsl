// The recurrence of recurrence.wgsl on tensor cores, a chunk of 32 tokens at a time, with the same hooks into memory.
//
// With D the decays between tokens, a those from the chunk's start, b those to its end and d that across it:
//   R = V - diag(a) K S        T = (I + diag(beta) strictly_lower(D * K Kᵀ))⁻¹ diag(beta)
//   O = diag(a) Q S + (D * Q Kᵀ) T R        S' = d S + Kᵀ diag(b) T R
// Unless it CORRECTS, R is V and T is diag(beta).
//
// One launch PREPARES every chunk at once, and leaves in `scratch` each token's row of Q, K, (D * Q Kᵀ) T and diag(b) T.
// Each row is float16 times a factor, which is among the token's gates. A second launch carries the state through them.
// Both have four subgroups, one for each 16 rows of two such matrices, stacked.
#include "ops/_common/sequences.wgsl"
#import "matrices.wgsl" as mma with context
{{ mma.definitions() }}
#set STEPS = (KEY_DIM + 15) // 16
#set KEY_STRIDE = 2 * STEPS + 1

const CHUNK = 32u;
const OCTETS = {{ 2 * STEPS }}u;
const KEY_STRIDE = {{ KEY_STRIDE }}u;

// In units of 16 bytes, a token has q and k for each head, and then two rows and the gates for each value head.
const TOKEN_UNITS = 2u * OCTETS * HEADS + 10u * VALUE_HEADS;

fn key_head_of(head: u32) -> u32 {
    return {{ "head % HEADS" if TILED_HEADS else "head / (VALUE_HEADS / HEADS)" }};
}

// Where a row of [Q; K] starts.
fn vector_at(token: u32, head: u32, row: u32) -> u32 {
    return 4u * (token * TOKEN_UNITS + (2u * key_head_of(head) + row / CHUNK) * OCTETS);
}

// Where a row of [(D * Q Kᵀ) T; diag(b) T] starts. Its gates follow: the factor of the same row of [Q; K] S, its own, and d.
fn square_at(token: u32, head: u32, row: u32) -> u32 {
    return 4u * (token * TOKEN_UNITS + 2u * OCTETS * HEADS + (2u * head + row / CHUNK) * 5u);
}

#if PREPARES
#include "ops/scan/shaders/prepare_chunks.wgsl"
#else
#include "ops/scan/shaders/carry_chunks.wgsl"
#endif
