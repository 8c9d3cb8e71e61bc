// Marks one post of a board as UNPOSTED: see peers.h.
const int64_t post = (place.group * place.height + place.y) * place.width + place.x;
for (int k = 0; k < 4; ++k) args.board[4 * post + k] = 0xffffffffu;
