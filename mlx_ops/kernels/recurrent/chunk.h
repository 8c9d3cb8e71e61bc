// The gated delta rule, a chunk of tokens at a time.
//
// In a chunk, let G be each token's decay since the chunk's start, E its decay until the chunk's end, and D[i, j] the
// decay from token j to token i. With the state S before the chunk:
//
//   P = D * (Q K^T)                     on and below the diagonal
//   T = (I + beta D * (K K^T))^-1 beta  with the product only below the diagonal
//   U = T (V - G K S^T)                 the updates. For Mamba-2 they are beta V.
//   O = G Q S^T + P U
//   S = G[-1] S + U^T E K
//
// prepare.h makes P, T and the decays, and walk.h makes O. The backward pass keeps only the inputs. It walks once more
// for U and each chunk's S, and once in reverse. Then gradients.h makes the gradients of Q, K, the decays and beta.
// channels.h has what differs if each channel has its own decay. A document starts with a token whose decay is 0.
//
// A kernel starts with its matrix units, and then with cuda_staged.h or direct.h. Both define:
//
//   Input<C, N>          N columns of a RowBlock as an operand: start_load(), and later at()
//   Floats<N>            the same for N adjacent floats, which at() gives as a pointer
//   load_transposed()    fills an accumulator with the transpose of an operand
//   put_rows()           starts to round an accumulator into device memory
//   put_transposed()     the same for its transpose
//   flush<C, N>()        finishes either, after a barrier
//   meet_helpers()       a barrier for the two halves of a walk's threadgroup, if it has helpers
//   see_loaded_tiles()   after that, lets products see what the helpers have loaded
//
// Then comes cuda_inverse.h or metal.h, which define invert(system, beta, to, place). After a barrier, that
// stores T = (I + beta A)^-1 beta, where `system` holds beta A below its diagonal and thread i has token i's
// beta. It substitutes forward in float32, since matrix products would cancel badly where keys are alike.
//
// Scratch arrays have the axes (batch, chunk, value head, ...), and the others (batch, token, head, ...).
#pragma once

#include "../matrix/device_tile.h"
#include "../matrix/store.h"

namespace ops {

enum { CHUNK_TOKENS = BLOCK_ROWS, SQUARE = CHUNK_TOKENS * CHUNK_TOKENS };
enum { SYSTEM_PITCH = CHUNK_TOKENS + 8, SYSTEM_WORDS = CHUNK_TOKENS * SYSTEM_PITCH };

// With a decay for each head, a chunk's scratch array `decays` holds three vectors, from these places on.
enum { FROM_START = 0, TO_END = CHUNK_TOKENS, RATES = 2 * CHUNK_TOKENS, DECAY_FLOATS = 3 * CHUNK_TOKENS };

struct Chunk {
  int64_t batch, first_token;  // The first token counts those of earlier rows too.
  int64_t number;              // So does this.
  int start, length;           // in its own row
  uint64_t real;               // the tokens that exist and are not padding

  // The chunk's rows of one head of an array with any strides.
  template <typename Pointer, typename Strides>
  inline RowBlock<Pointer> of(Pointer array, Strides strides, int head, int size) const thread {
    return {array + (batch * strides[0] + start * strides[1] + head * strides[2]), strides[1], strides[3], real, size};
  }

  // The chunk's rows of one head of a row-major array.
  template <typename Pointer>
  inline RowBlock<Pointer> of(Pointer array, int head, int heads, int size) const thread {
    return {array + (first_token * heads + head) * size, heads * size, 1, real, size};
  }

  // Where its results go in such an array, from column `first` on. Padding is written too.
  template <typename Pointer>
  inline DeviceMatrix<Pointer, 1, ANY_WIDTH> into(Pointer array, int head, int heads, int size, int first) const
      thread {
    return {array + ((first_token * heads + head) * size + first), length, heads * size, 0, 1, size - first};
  }
};

template <typename Pointer>
inline uint64_t real_tokens(Pointer words, int64_t number, int) {
  return uint64_t(words[2 * number + 1]) << 32 | words[2 * number];
}
inline uint64_t real_tokens(Absent, int64_t, int length) { return first_rows(length); }

template <typename Args>
inline Chunk chunk_at(thread const Args& args, int batch, int index) {
  const int start = index * CHUNK_TOKENS, length = minimum(int(args.length) - start, int(CHUNK_TOKENS));
  const int64_t number = batch * args.chunks + index;
  return {batch, batch * args.length + start, number, start, length, real_tokens(args.real, number, length)};
}

// Takes the fastest axis, of this size, off the number of a threadgroup.
inline int next_index(thread int& rest, int size) {
  const int index = rest - quotient(rest, size) * size;
  rest = quotient(rest, size);
  return index;
}

// The backward pass divides by beta, so there args.min_beta keeps it away from 0.
template <typename Args>
inline float beta_at(thread const Args& args, Chunk chunk, int head, int token) {
  const float beta = token < chunk.length ? args.beta[(chunk.first_token + token) * args.heads + head] : 0.0f;
  return fabs(beta) < args.min_beta ? args.min_beta : beta;
}

template <typename Pointer, int N>
inline void scale_columns(thread Accumulator<N>& matrix, Pointer factors, float sign, Place place) {
  EACH_ELEMENT(N, i, r, c) matrix.at[i][r][c] *= sign * factors[8 * i + lane_column(place) + c];
}

}  // namespace ops
