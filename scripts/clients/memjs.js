// Usage: node memjs.js HOST:PORT
const assert = require("node:assert/strict");
const memjs = require("memjs");

async function main() {
  const cache = memjs.Client.create(process.argv[2], { timeout: 60, conntimeout: 60, retries: 1 });
  const read = async (key) => (await cache.get(key)).value?.toString();

  // All in flight at once on one socket, and matched to their replies by opaque.
  const keys = Array.from({ length: 500 }, (_, number) => `key:${number}`);
  const values = keys.map((key, number) => key.repeat(number + 1));
  const stored = await Promise.all(keys.map((key, number) => cache.set(key, values[number], {})));
  assert.ok(stored.every((success) => success));
  assert.deepEqual(await Promise.all(keys.map(read)), values);

  assert.equal(await cache.add("key:0", "other", {}), false);
  assert.equal(await cache.append("key:0", "!"), true);
  assert.equal(await read("key:0"), "key:0!");
  assert.equal((await cache.increment("counter", 1, { initial: 10 })).value, 10);
  assert.equal((await cache.increment("counter", 5, {})).value, 15);
  assert.equal(await cache.touch("counter", 300), true);
  assert.equal(await cache.delete("counter"), true);
  assert.equal(await read("counter"), undefined);
  cache.close();
  console.log("ok");
}

main();
