// Summaries of segment ids, from which a threadgroup tells which blocks it can skip.
#pragma once

#include "../common/arguments.h"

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

// A simdgroup summarizes `args.rows` rows. Each stored id stands for `args.group` adjacent rows.
template <typename Id, typename Args>
inline void summarize_segments(thread const Args& args, Place place) {
  const int length = args.ids_shape.sizes[1], rows = int(args.rows), group = int(args.group);
  const int count = quotient(length * group + rows - 1, rows);
  const int index = place.group() * (place.width / 32) + place.simdgroup, batch = quotient(index, count);
  if (batch >= args.ids_shape.sizes[0]) return;
  const int first_row = (index - batch * count) * rows;
  const int first = quotient(first_row, group), last = minimum(quotient(first_row + rows - 1, group), length - 1);
  const int64_t origin = int64_t(batch) * length;
  Summary<Id> summary = {args.ids[origin + first], args.ids[origin + first], 0};
  for (int i = first + place.lane; i <= last; i += 32) {
    const Id id = args.ids[origin + i];
    summary.merge({id, id, id >= 0 ? Id(1u << uint(id & 31)) : Id(0)});
  }
  UNROLL
  for (ushort lanes = 1; lanes < 32; lanes *= 2) {
    const ushort other = place.lane ^ lanes;
    summary.merge(
        {from_lane(summary.lowest, other), from_lane(summary.highest, other), from_lane(summary.residues, other)});
  }
  device Id* to = args.summaries + 3 * int64_t(index);
  if (place.lane == 0) to[0] = summary.lowest, to[1] = summary.highest, to[2] = summary.residues;
}

}  // namespace ops
