//! The file of `--tenants`, checked and in plain units.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use super::listen;
use super::settings::{Listen, Security, Tls};
use crate::access::{Role, plain_name};
use crate::base::tenant::{Quota, TENANTS_MAX, Tenant};

const NAME_BYTES_MAX: usize = 64;

#[derive(Clone, Default)]
pub struct TenantsFile {
    /// `default` is the first, whether or not the file names it.
    pub tenants: Vec<TenantSettings>,
    /// By their plain names: the place of each one's tenant in that list, and its role.
    pub users: BTreeMap<Box<[u8]>, (Option<usize>, Role)>,
    pub realm: Option<String>,
}

#[derive(Clone, Default)]
pub struct TenantSettings {
    pub name: String,
    pub quota: Quota,
    pub connections_max: Option<u32>,
    pub listen: Vec<Address>,
}

#[derive(Clone)]
pub struct Address {
    /// It has a port.
    pub entry: Listen,
    pub line: usize,
}

/// What a file must fit.
#[derive(Clone, Copy, Default)]
pub struct Surroundings<'a> {
    pub memory_bytes: usize,
    pub tls: Option<&'a Tls>,
    /// The host's name, if accounts may be spelt with it or without.
    pub realm: Option<&'a str>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    admins: Vec<Spanned<String>>,
    #[serde(default)]
    tenants: BTreeMap<Spanned<String>, Table>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as [tenants.shop]")]
struct Table {
    users: Vec<Spanned<String>>,
    read_only_users: Vec<Spanned<String>>,
    reserved_mb: Option<Spanned<i64>>,
    max_mb: Option<Spanned<i64>>,
    max_connections: Option<Spanned<i64>>,
    listen: Vec<Spanned<String>>,
}

/// Where in the file, and why.
type Mistake = (Range<usize>, String);

fn line_of(bytes: &[u8], span: Range<usize>) -> usize {
    1 + memchr::memchr_iter(b'\n', &bytes[..span.start.min(bytes.len())]).count()
}

impl TenantsFile {
    /// An error starts with its line.
    pub fn parse(bytes: &[u8], surroundings: Surroundings) -> Result<Self, String> {
        Self::read(bytes, surroundings).map_err(|(span, why)| {
            let line = line_of(bytes, span);
            // The parser quotes keys as they are.
            let visible = |it: char| if it.is_control() { it.escape_debug().to_string() } else { it.into() };
            format!("line {line}: {}", why.chars().map(visible).collect::<String>())
        })
    }

    fn read(bytes: &[u8], surroundings: Surroundings) -> Result<Self, Mistake> {
        let not_text = |at| (at..at, "this is not UTF-8; save the file as that".to_owned());
        let text = str::from_utf8(bytes).map_err(|error| not_text(error.valid_up_to()))?;
        text.find('\0').map_or(Ok(()), |at| Err(not_text(at)))?;
        let Document { admins, tenants } =
            toml::from_str(text).map_err(|error| (error.span().unwrap_or(0..0), error.message().into()))?;
        let default = TenantSettings { name: Tenant::DEFAULT_NAME.into(), ..TenantSettings::default() };
        let realm = surroundings.realm.map(str::to_owned);
        let mut file = Self { tenants: vec![default], users: BTreeMap::new(), realm };
        // So that of two lines which contradict each other the later is blamed.
        let mut tenants: Vec<_> = tenants.into_iter().collect();
        tenants.sort_by_key(|(name, _)| name.span().start);
        for (name, table) in tenants {
            file.add_tenant((&name, &table), bytes, surroundings)?;
        }
        for admin in &admins {
            let (_, role) = file.users.entry(file.user_name(admin)?).or_insert((None, Role::Admin));
            if std::mem::replace(role, Role::Admin) == Role::Reader {
                return Err((admin.span(), format!("the admin {:?} is also read-only", admin.get_ref())));
            }
        }
        Ok(file)
    }

    fn add_tenant(
        &mut self,
        (name, table): (&Spanned<String>, &Table),
        bytes: &[u8],
        surroundings: Surroundings,
    ) -> Result<(), Mistake> {
        let (span, name) = (name.span(), name.get_ref());
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) || !name.bytes().all(is_plain) {
            let rule = "letters, digits, dots, hyphens and underscores";
            return Err((span, format!("the tenant's name {name:?} must be 1 to {NAME_BYTES_MAX} {rule}")));
        }
        let place = if name == Tenant::DEFAULT_NAME { 0 } else { self.tenants.len() };
        if place == TENANTS_MAX {
            return Err((span, format!("there can be {TENANTS_MAX} tenants, with the default one")));
        } else if place > 0 {
            self.tenants.push(TenantSettings { name: name.clone(), ..TenantSettings::default() });
        }
        self.tenants[place].quota = self.quota(table, surroundings.memory_bytes)?;
        self.tenants[place].connections_max = number("max_connections", &table.max_connections, 1)?;
        for (users, role) in [(&table.users, Role::Member), (&table.read_only_users, Role::Reader)] {
            users.iter().try_for_each(|user| self.add_user(user, place, role))?;
        }
        for text in &table.listen {
            let entry = self.address(text.get_ref(), surroundings);
            let entry = entry.map_err(|why| (text.span(), format!("listen {:?}: {why}", text.get_ref())))?;
            self.tenants[place].listen.push(Address { entry, line: line_of(bytes, text.span()) });
        }
        Ok(())
    }

    fn quota(&self, table: &Table, memory_bytes: usize) -> Result<Quota, Mistake> {
        let bytes = |mebibytes: u32| (mebibytes as usize) << 20;
        let reserved_bytes = number("reserved_mb", &table.reserved_mb, 0)?.map_or(0, bytes);
        let max_bytes = number("max_mb", &table.max_mb, 1)?.map(bytes);
        let span = |value: &Option<Spanned<i64>>| value.as_ref().map_or(0..0, Spanned::span);
        let sum = reserved_bytes + self.tenants.iter().map(|it| it.quota.reserved_bytes).sum::<usize>();
        if sum > memory_bytes {
            let (sum, limit) = (sum >> 20, memory_bytes >> 20);
            let why = format!("with this reserved_mb, {sum} MiB are reserved, which is above -m {limit}");
            Err((span(&table.reserved_mb), why))
        } else if max_bytes.is_some_and(|max_bytes| max_bytes < reserved_bytes) {
            Err((span(&table.max_mb), "max_mb is below reserved_mb".into()))
        } else {
            Ok(Quota { reserved_bytes, max_bytes })
        }
    }

    fn user_name(&self, user: &Spanned<String>) -> Result<Box<[u8]>, Mistake> {
        match plain_name(user.get_ref().as_bytes(), self.realm.as_deref()) {
            [] => Err((user.span(), "a user's name is empty".into())),
            name => Ok(name.into()),
        }
    }

    fn add_user(&mut self, user: &Spanned<String>, place: usize, role: Role) -> Result<(), Mistake> {
        let why = match self.users.insert(self.user_name(user)?, (Some(place), role)) {
            Some((Some(other), _)) if other != place => {
                format!("is in two tenants, {} and {}", self.tenants[other].name, self.tenants[place].name)
            }
            Some((_, other)) if other != role => "is in both users and read_only_users".into(),
            _ => return Ok(()),
        };
        Err((user.span(), format!("the user {:?} {why}", user.get_ref())))
    }

    fn address(&self, text: &str, surroundings: Surroundings) -> Result<Listen, String> {
        let entry = listen::entry(text.trim(), &mut Vec::new())?;
        let is_same =
            |Address { entry: other, .. }: &Address| (&other.host, other.port) == (&entry.host, entry.port);
        let why = match (entry.security, surroundings.tls) {
            _ if entry.port.is_none_or(|port| port == 0) => "it needs a port, as in 127.0.0.1:11212",
            _ if let Some(owner) = self.tenants.iter().find(|it| it.listen.iter().any(is_same)) => {
                return Err(format!("the tenant {} has that address already", owner.name));
            }
            (Some(Security::BasicTls | Security::MutualTls), None) => "btls: and mtls: need -Z",
            (Some(Security::MutualTls), Some(Tls { ca_cert: None, .. })) => "mtls: needs -o ssl_ca_cert=FILE",
            _ => return Ok(entry),
        };
        Err(why.into())
    }

    /// All the addresses that tenants have.
    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.tenants.iter().flat_map(|tenant| &tenant.listen)
    }
}

fn number(key: &str, value: &Option<Spanned<i64>>, least: i32) -> Result<Option<u32>, Mistake> {
    let Some(value) = value else { return Ok(None) };
    match i32::try_from(*value.get_ref()) {
        Ok(number) if number >= least => Ok(Some(number.cast_unsigned())),
        _ => Err((value.span(), format!("{key} must be from {least} to {}", i32::MAX))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<TenantsFile, String> {
        let surroundings = Surroundings { memory_bytes: 64 << 20, realm: Some("host"), ..Default::default() };
        TenantsFile::parse(text.as_bytes(), surroundings)
    }

    #[test]
    fn files_work_however_they_were_saved() {
        let file = "admins = ['ops']\n\n[tenants.shop] # ours\nusers = [\"ann@host\"]\nreserved_mb = 64\n";
        for text in [file.into(), file.replace('\n', "\r\n"), format!("\u{feff}{}", file.trim_end())] {
            let file = parse(&text).unwrap();
            assert_eq!(file.tenants[1].quota, Quota { reserved_bytes: 64 << 20, max_bytes: None });
            assert_eq!(file.users[&b"ann"[..]], (Some(1), Role::Member));
            assert_eq!(file.users[&b"ops"[..]], (None, Role::Admin));
        }
        assert_eq!(parse("").unwrap().tenants.len(), 1);
    }

    #[test]
    fn an_error_names_its_line_and_its_cause() {
        let crowd: String = (0..TENANTS_MAX).map(|number| format!("[tenants.t{number}]\n")).collect();
        let cases = [
            ("admin = []", "line 1: unknown field `admin`"),
            ("\u{feff}[tenants.a]\r\n\r\nreserved = 1", "line 3: unknown field `reserved`"),
            ("[tenants.a]\n\"x\\ny\" = 1", "line 2: unknown field `x\\ny`"),
            ("[tenants.a]\n[tenants.a]", "line 2: duplicate key"),
            ("[tenants.a]\nusers = 'ann'", "line 2: invalid type"),
            ("[tenants]\nusers = 1", "line 2: invalid type: integer `1`, expected a table"),
            (
                "[tenants.b]\nusers=['u']\n[tenants.a]\nusers=['u@host']",
                "line 4: the user \"u@host\" is in two",
            ),
            ("[tenants.a]\nusers=['u']\nread_only_users=['u']", "line 3: the user \"u\" is in both"),
            ("admins=['u']\n[tenants.a]\nread_only_users=['u']", "line 1: the admin \"u\" is also read-only"),
            ("[tenants.a]\nusers=[' ']", "line 2: a user's name is empty"),
            (
                "[tenants.a]\nreserved_mb=60\n[tenants.default]\nreserved_mb=5",
                "line 4: with this reserved_mb, 65",
            ),
            ("[tenants.a]\nreserved_mb=8\nmax_mb=7", "line 3: max_mb is below reserved_mb"),
            ("[tenants.a]\nreserved_mb=-1", "line 2: reserved_mb must be from 0"),
            ("[tenants.a]\nmax_connections=0", "line 2: max_connections must be from 1"),
            ("\n[tenants.\"a b\"]", "line 2: the tenant's name \"a b\" must be"),
            ("[tenants.a]\nlisten=['::1']", "line 2: listen \"::1\": it needs a port"),
            ("[tenants.a]\nlisten=['mtls:h:1']", "line 2: listen \"mtls:h:1\": btls: and mtls: need -Z"),
            (
                "[tenants.a]\nlisten=['h:1']\n[tenants.b]\nlisten=['h:1']",
                "line 4: listen \"h:1\": the tenant a",
            ),
            ("a\0d\0", "line 1: this is not UTF-8"),
            (&crowd, "line 1024: there can be 1024 tenants"),
        ];
        for (text, expected) in cases {
            let error = parse(text).err().unwrap_or_default();
            assert!(error.starts_with(expected), "{text:?}: {error}");
        }
    }
}
