//! A distributed hash map, on remote calls. Each key has one owner, which keeps it in an ordinary map.

mod batch;
mod part;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;
use std::sync::Arc;

use batch::Batch;
use part::{FIRST_UPDATE, GET, INSERT, INSERT_QUIETLY, Operations, Part, REMOVE};
use rustc_hash::FxBuildHasher;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::rpc::Client;
use crate::rpc::wire::{decode, decode_all, encode};
use crate::team::{Identity, mix};
use crate::{Op, Result, Started, Team};

/// A hash map that is spread over a team. Any rank, and any of its threads, may access it at any time. It grows by itself.
///
/// Each operation on a key is atomic, and has taken effect at the key's owner when its call returns. A batch gives its
/// results in input order, and entries with one key take effect in that order. If a batch fails, some of its entries may
/// have taken effect, or may yet.
///
/// A key's [`Hash`] must be the same on every rank, so it must not depend on an address. A rank that drops the map
/// goes on serving its part until every rank has.
///
/// ```
/// # farside::testing::run(3, |world| {
/// let ranks = farside::Map::<String, usize>::new(world)?;
/// ranks.insert(format!("rank {}", world.rank()), world.rank())?;
/// assert_eq!(ranks.count()?, 3);
/// assert_eq!(ranks.get_each(["rank 2", "rank 3"])?, [Some(2), None]);
/// # Ok(()) });
/// ```
pub struct Map<K, V> {
    /// Shared with the map's updaters.
    client: Arc<Client<Part<K, V>>>,
}

impl<K, V> Map<K, V>
where
    K: Hash + Eq + Serialize + DeserializeOwned + Send + 'static,
    V: Serialize + DeserializeOwned + Send + 'static,
{
    /// Makes an empty map. Collective.
    #[track_caller]
    pub fn new(team: &Team) -> Result<Self> {
        let identity = const { Identity::new("Map::new") }.with_type::<K>().with_type::<V>();
        let part = Part { entries: HashMap::new(), updates: Vec::new() };
        Ok(Self { client: Arc::new(Client::new(team, identity, part, Box::new(Operations))?) })
    }

    /// The rank that holds a key. Like the calls that follow, it takes a `&str` for a `String`, or a slice for a `Vec`.
    pub fn owner<Q: ToOwned<Owned = K> + Hash + ?Sized>(&self, key: &Q) -> usize {
        self.owner_of(key)
    }

    #[inline]
    fn owner_of(&self, key: &(impl Hash + ?Sized)) -> usize {
        let hash = mix(0, FxBuildHasher.hash_one(key));
        ((u128::from(hash) * self.client.team().size() as u128) >> 64) as usize
    }

    #[track_caller]
    fn call<R: DeserializeOwned>(&self, owner: usize, operation: u32, entry: impl Serialize) -> Result<R> {
        decode_all(&self.client.call(owner, |to| encode(to, &(operation, 1u32, entry)))?)
    }

    #[inline]
    #[track_caller]
    fn call_each<E: Serialize, R: DeserializeOwned>(
        &self,
        operation: u32,
        entries: impl IntoIterator<Item = E>,
        owner: impl Fn(&E) -> usize,
    ) -> Result<Vec<R>> {
        let mut batch = Batch::new(&self.client, operation);
        for entry in entries {
            batch.add(owner(&entry), &entry)?;
        }
        batch.finish()
    }

    /// Sets a key's value, and returns its old one.
    #[track_caller]
    pub fn insert(&self, key: K, value: V) -> Result<Option<V>> {
        self.call(self.owner_of(&key), INSERT, (key, value))
    }

    /// A copy of a key's value.
    #[track_caller]
    pub fn get<Q: ToOwned<Owned = K> + Hash + Serialize + ?Sized>(&self, key: &Q) -> Result<Option<V>> {
        self.call(self.owner_of(key), GET, key)
    }

    /// Starts a [`get`](Self::get). Gets that are under way together are aggregated.
    #[track_caller]
    pub fn start_get<Q>(&self, key: &Q) -> Result<Started<'_, Option<V>>>
    where
        Q: ToOwned<Owned = K> + Hash + Serialize + ?Sized,
    {
        self.client.start_call(self.owner_of(key), |to| encode(to, &(GET, 1u32, key)), decode_all)
    }

    /// Removes a key, and returns its value.
    #[track_caller]
    pub fn remove<Q: ToOwned<Owned = K> + Hash + Serialize + ?Sized>(&self, key: &Q) -> Result<Option<V>> {
        self.call(self.owner_of(key), REMOVE, key)
    }

    /// Sets each key's value. The iterator is consumed only as fast as the owners take its entries.
    #[track_caller]
    pub fn insert_each(&self, entries: impl IntoIterator<Item = (K, V)>) -> Result<()> {
        self.call_each::<_, ()>(INSERT_QUIETLY, entries, |(key, _)| self.owner_of(key)).map(drop)
    }

    /// A [`get`](Self::get) of each key.
    #[track_caller]
    pub fn get_each<'k, Q>(&self, keys: impl IntoIterator<Item = &'k Q>) -> Result<Vec<Option<V>>>
    where
        Q: ToOwned<Owned = K> + Hash + Serialize + ?Sized + 'k,
    {
        self.call_each(GET, keys, |key| self.owner_of(*key))
    }

    /// A [`remove`](Self::remove) of each key.
    #[track_caller]
    pub fn remove_each<'k, Q>(&self, keys: impl IntoIterator<Item = &'k Q>) -> Result<Vec<Option<V>>>
    where
        Q: ToOwned<Owned = K> + Hash + Serialize + ?Sized + 'k,
    {
        self.call_each(REMOVE, keys, |key| self.owner_of(*key))
    }

    /// Registers a way to update an entry in place, at its owner. `update` gets the entry and the caller's operand,
    /// and its result goes back. If it panics, the caller gets an error. Collective.
    ///
    /// ```
    /// # farside::testing::run(3, |world| {
    /// let counts = farside::Map::<char, u64>::new(world)?;
    /// let add = counts.updater(|entry, amount: u64| *entry.or_default() += amount)?;
    /// add.update_each("banana".chars().map(|letter| (letter, 1)))?;
    /// counts.barrier()?;
    /// assert_eq!(counts.get(&'a')?, Some(9));
    /// # Ok(()) });
    /// ```
    #[track_caller]
    pub fn updater<A, R>(
        &self,
        mut update: impl FnMut(Entry<'_, K, V>, A) -> R + Send + 'static,
    ) -> Result<Updater<K, V, A, R>>
    where
        A: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        let identity = const { Identity::new("Map::updater") }.with_type::<A>().with_type::<R>();
        let each = move |entries: &mut HashMap<K, V>, count: u32, mut call: &[u8], reply: &mut Vec<u8>| {
            (0..count).try_for_each(|_| {
                let (key, operand) = decode(&mut call)?;
                encode(reply, &update(entries.entry(key), operand))
            })
        };
        let context = self.client.team().context();
        // The first round keeps a mismatch from leaving the ranks with different lists, and the second keeps a rank
        // from using the update before all have it.
        context.enter(identity)?.barrier()?;
        let added = self.client.lock_state(|part| {
            part.updates.push(Box::new(each));
            FIRST_UPDATE + part.updates.len() as u32 - 1
        });
        let operation = context.enter(identity)?.share_failure(added)??;
        Ok(Updater { map: Self { client: self.client.clone() }, operation, signature: PhantomData })
    }

    /// Gives `body` the entries that this rank owns. Operations on them wait meanwhile, so `body` cannot use the map.
    /// Other ranks do not find a key that it adds, unless this rank is that key's [`owner`](Self::owner).
    pub fn lock_local<T>(&self, body: impl FnOnce(&mut HashMap<K, V>) -> T) -> Result<T> {
        self.client.lock_state(|part| body(&mut part.entries))
    }

    /// Returns once the operations that any rank began before it have taken effect. Collective.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.client.barrier("Map::barrier")
    }

    /// The number of entries on all ranks. Collective. It begins with a [`barrier`](Self::barrier).
    #[track_caller]
    pub fn count(&self) -> Result<usize> {
        self.client.barrier("Map::count")?;
        let mut count = [self.lock_local(|entries| entries.len())?];
        self.client.team().allreduce_in("Map::count", &mut count, Op::Sum).map(|()| count[0])
    }
}

impl<K, V> fmt::Debug for Map<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Map").field("team", self.client.team()).finish_non_exhaustive()
    }
}

/// A way to update a map's entries in place, with operands `A` and results `R`. See [`Map::updater`].
///
/// It borrows nothing, so it can be kept beside its map or moved into a handler. The map is dropped with the last of them.
pub struct Updater<K, V, A, R = ()> {
    map: Map<K, V>,
    operation: u32,
    signature: PhantomData<fn(A) -> R>,
}

impl<K, V, A, R> Updater<K, V, A, R>
where
    K: Hash + Eq + Serialize + DeserializeOwned + Send + 'static,
    V: Serialize + DeserializeOwned + Send + 'static,
    A: Serialize,
    R: DeserializeOwned,
{
    /// Updates a key's entry.
    #[track_caller]
    pub fn update(&self, key: K, operand: A) -> Result<R> {
        self.map.call(self.map.owner_of(&key), self.operation, (key, operand))
    }

    /// Updates each key's entry. The iterator is consumed only as fast as the owners take its entries.
    #[track_caller]
    pub fn update_each(&self, updates: impl IntoIterator<Item = (K, A)>) -> Result<Vec<R>> {
        self.map.call_each(self.operation, updates, |(key, _)| self.map.owner_of(key))
    }
}

impl<K, V, A, R> fmt::Debug for Updater<K, V, A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Updater").field("map", &self.map).finish_non_exhaustive()
    }
}
