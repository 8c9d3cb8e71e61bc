// Summaries of segment ids, from which a threadgroup tells which blocks it can skip.
#pragma once

#include "../matrix/pipeline.h"

namespace ops {

// These read an optional array of ids, where a call without segments has one segment.
template <typename Id, typename Pointer>
inline Id id_at(Pointer ids, int64_t index) {
  return ids[index];
}

template <typename Id>
inline Id id_at(Absent, int64_t) {
  return 0;
}

enum { SUMMARIZED_IDS = 16 };  // One stored summary stands for so many ids, whatever a kernel's tiling.

// Ids need not be sorted, so a range alone would often overlap one with which it shares no id.
template <typename Id>
struct Summary {
  Id lowest, highest;
  Id residues;  // has bit id % 32 set for each id that is not padding

  template <typename Pointer>
  inline void read(Pointer summaries, int64_t index) thread {
    lowest = id_at<Id>(summaries, 3 * index);
    highest = id_at<Id>(summaries, 3 * index + 1);
    residues = id_at<Id>(summaries, 3 * index + 2);
  }

  inline void merge(Summary other) thread {
    if (other.lowest < lowest) lowest = other.lowest;
    if (other.highest > highest) highest = other.highest;
    residues |= other.residues;
  }

  inline bool may_share_an_id(Summary other) const thread {
    return lowest <= other.highest && other.lowest <= highest && (residues & other.residues) != 0;
  }

  inline bool may_hold(Id id) const thread { return may_share_an_id({id, id, Id(1u << uint(id & 31))}); }

  inline bool is_one_segment_with(Summary other) const thread {
    return lowest == other.highest && highest == other.lowest;
  }
};

// The summary of a span of a sequence's `count` rows or columns, where each id stands for GROUP of those.
// It may take in some ids on either side.
template <typename Id, int GROUP, typename Pointer>
inline Summary<Id> stored_summary(Pointer summaries, int batch, int count, Span span) {
  enum { EACH = GROUP * SUMMARIZED_IDS };
  const int64_t origin = int64_t(batch) * ceil_div(count, EACH);
  Summary<Id> summary, next;
  summary.read(summaries, origin + quotient(span.begin, int(EACH)));
  NO_UNROLL
  for (int n = quotient(span.begin, int(EACH)) + 1; n * EACH < span.end; ++n) {
    next.read(summaries, origin + n);
    summary.merge(next);
  }
  return summary;
}

// Which keys a query sees, as far as their ids tell. The last two take summaries of each.
template <typename Id, bool SHARED_PROMPTS>
struct IdRule {
  int lookback;

  inline bool sees(Id query, Id key) const thread { return query == key; }
  inline bool may_see(Summary<Id> queries, Summary<Id> keys) const thread { return queries.may_share_an_id(keys); }
  inline bool sees_all(Summary<Id> queries, Summary<Id> keys) const thread { return queries.is_one_segment_with(keys); }
};

// The rule for the ids of ops/attention/shared_prompts.py, which rise along the row.
template <typename Id>
struct IdRule<Id, true> {
  int lookback;

  static inline uint segment(Id id) { return uint(id >> 32); }
  static inline uint prompt(Id id) { return segment(id) & 0xffff0000u; }
  static inline int position(Id id) { return int(uint(id)); }
  static inline bool is_one_segment(Summary<Id> ids) { return segment(ids.lowest) == segment(ids.highest); }

  inline bool sees(Id query, Id key) const thread {
    return (segment(key) == segment(query) || segment(key) == prompt(query)) &&
           position(query) - position(key) <= lookback;
  }

  // The first query's prompt is the only one that may lie wholly before the queries.
  inline bool may_see(Summary<Id> queries, Summary<Id> keys) const thread {
    const int back = minimum(lookback, position(queries.lowest));
    const Id start = Id(prompt(queries.lowest)) << 32,
             first = is_one_segment(queries) ? position(queries.lowest) - back : 0;
    const bool own = keys.highest >= queries.lowest - back && keys.lowest <= queries.highest;
    return own || (keys.highest >= start + first && segment(keys.lowest) <= segment(start));
  }

  inline bool sees_all(Summary<Id> queries, Summary<Id> keys) const thread {
    return is_one_segment(queries) && is_one_segment(keys) && sees(queries.highest, keys.lowest);
  }
};

template <typename C, typename Args>
inline IdRule<typename C::Id, bool(C::SHARED_PROMPTS)> id_rule(thread const Args& args) {
  return {int(args.lookback)};
}

// Metal shuffles at most 32 bits.
template <typename Id>
inline Id from_lane(Id id, ushort lane) {
  const uint low = simd_shuffle(uint(id), lane);
  return sizeof(Id) == 4 ? Id(low) : Id(uint64_t(simd_shuffle(uint(uint64_t(id) >> 32), lane)) << 32 | low);
}

// A thread makes one summary.
template <typename Id, typename Args>
inline void summarize_segments(thread const Args& args, Place place) {
  const int length = args.ids_shape.sizes[1], count = ceil_div(length, SUMMARIZED_IDS);
  const int index = place.group() * place.width + place.index(), batch = quotient(index, count);
  if (batch >= args.ids_shape.sizes[0]) return;
  const int first = (index - batch * count) * SUMMARIZED_IDS;
  const auto ids = args.ids + batch * args.ids_strides[0];
  Summary<Id> summary = {ids[first * args.ids_strides[1]], ids[first * args.ids_strides[1]], 0};
  UNROLL
  for (int i = 0; i < SUMMARIZED_IDS; ++i) {
    const Id id = ids[minimum(first + i, length - 1) * args.ids_strides[1]];
    summary.merge({id, id, id >= 0 ? Id(1u << uint(id & 31)) : Id(0)});
  }
  device Id* to = args.summaries + 3 * int64_t(index);
  to[0] = summary.lowest, to[1] = summary.highest, to[2] = summary.residues;
}

}  // namespace ops
