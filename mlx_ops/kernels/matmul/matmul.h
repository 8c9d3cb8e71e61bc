// The kernel of adapters and experts: a sum of matrix products, and then an epilogue.
//
// Python chooses its parameters: a struct from work.h that divides the result among threadgroups, an
// epilogue from epilogues.h or activation.h, and the terms of the sum.
#pragma once
#include "activation.h"
#include "factors.h"

namespace ops {

// One product. With two right factors, each makes half of the accumulator's columns.
// T has the choices of each factor, and the STAGES and the LAG of add_product().
template <typename T, typename Left, typename Right, typename Other>
struct Term {
  typedef T Choices;
  Left left;
  Right right;
  Other other;
};

template <typename T, typename Left, typename Right>
inline Term<T, Left, Right, Absent> term(Left left, Right right) {
  return {left, right, {}};
}
template <typename T, typename Left, typename Right, typename Other>
inline Term<T, Left, Right, Other> term(Left left, Right right, Other other) {
  return {left, right, other};
}

template <typename C, typename T, typename Right>
inline auto right_factor(Right right, Absent, Work work) {
  return factor_of<C, typename T::Right>(right, work);
}
template <typename C, typename T, typename Right, typename Other>
inline auto right_factor(Right right, Other other, Work work) {
  return stacked(factor_of<C, typename T::Right>(right, work), factor_of<C, typename T::Other>(other, work));
}

inline bool has_two_rights(Absent) { return false; }
template <typename Other>
inline bool has_two_rights(Other) {
  return true;
}

template <typename C, typename Result>
inline void add_terms(thread Result&, Work, bool, Place, threadgroup uint*) {}
template <typename C, typename Result, typename First, typename... Rest>
inline void add_terms(thread Result& c, Work work, bool wanted, Place place, threadgroup uint* memory, First first,
                      Rest... rest) {
  typedef typename First::Choices T;
  const int blocks = work.blocks(first.left.depth, T::Left::DEPTH);
  // add_product() takes no blocks too. But unless CUDA knows that there are some, it makes the products of two
  // quantized right factors wait for the next block's loads, which takes a seventh longer.
  if (blocks > 0 || !has_two_rights(first.other)) {
    add_product<T::STAGES, T::LAG, T::Left::PRECISE>(c, factor_of<C, typename T::Left>(first.left, work),
                                                     right_factor<C, T>(first.right, first.other, work), blocks, wanted,
                                                     place, memory);
  }
  add_terms<C>(c, work, wanted, place, memory, rest...);
}

template <typename C>
inline void store_sums(Work, int, Place) {}
template <typename C, typename First, typename... Rest>
inline void store_sums(Work work, int column_tiles, Place place, First first, Rest... rest) {
  store_sum<C>(first.left, first.left.sum, work, column_tiles, place);
  store_sums<C>(work, column_tiles, place, rest...);
}

// With C::EPILOGUE_OFFSET, the epilogue's tiles have memory of their own, and load while the products run.
template <typename C, typename Division, typename Epilogue, typename Args, typename... Terms>
inline void matmul(thread const Args& args, Place place, threadgroup uint* memory, Terms... terms) {
  const Work work = Division::template work<C>(args, place);
  if (work.first_row >= work.end_row) return;
  const bool wanted = has_wanted_rows(work.end_row - work.first_row, place);
  Accumulator<C::ACCUMULATOR_COLUMNS> c;
  c.clear();

  threadgroup uint* tiles = memory + C::EPILOGUE_OFFSET;
  if (C::EPILOGUE_OFFSET > 0) Epilogue::load(args, work, place, tiles);
  add_terms<C>(c, work, wanted, place, memory, terms...);
  if (C::EPILOGUE_OFFSET == 0) Epilogue::load(args, work, place, tiles);
  if (C::EPILOGUE_TILES > 0) wait_for_tiles();
  Epilogue::finish(c, args, work, place, tiles);
  store_sums<C>(work, ceil_div(int(args.columns), C::WIDTH), place, terms...);
}

}  // namespace ops
