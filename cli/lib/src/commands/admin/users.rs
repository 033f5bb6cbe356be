//! Users and certificates.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use phdfs_client::{AccessKey, NewUser, RevokedCertificate, User};
use phdfs_common::transport::{CertificateAuthority, Role, TlsFiles};
use serde_json::json;

use crate::{context::Context, output::time};

#[derive(Subcommand)]
pub enum Action {
    /// Add, list and revoke users and their S3 keys
    #[command(subcommand)]
    User(UserAction),
    /// Issue, revoke and list the certificates of admins and nodes
    #[command(subcommand)]
    Certificate(CertificateAction),
    /// Give certificates new dates, in place; nodes and clients take them up while they run
    Renew {
        /// Each a certificate.pem. Its key is not needed, and stays the same
        #[arg(required = true)]
        certificates: Vec<PathBuf>,
        /// How long they last from now
        #[arg(long, default_value_t = 3650, value_parser = clap::value_parser!(u32).range(1..=3650))]
        days: u32,
        #[command(flatten)]
        authority: Authority,
    },
}

#[derive(Subcommand)]
pub enum UserAction {
    /// Add a user, and write the directory to hand to them
    Add {
        name: String,
        /// Gets client.toml, tls/ and the token for gateways [default: ./NAME]
        #[arg(long)]
        dir: Option<PathBuf>,
        /// Let them use only datasets that others make
        #[arg(long)]
        no_create: bool,
        /// Let them make datasets, though they were not allowed to before their revocation
        #[arg(long, conflicts_with = "no_create")]
        create: bool,
        #[command(flatten)]
        authority: Authority,
    },
    /// List the users
    List,
    /// Make a key for S3 clients, with a user's rights, and print it
    Key {
        /// A user, or `admin` for all rights
        name: String,
        /// List their keys, without the secrets
        #[arg(long)]
        list: bool,
        /// End this key of theirs
        #[arg(long, value_name = "ACCESS_KEY", conflicts_with = "list")]
        revoke: Option<String>,
    },
    /// End a user's certificate, token and S3 keys
    Revoke { name: String },
}

#[derive(Subcommand)]
pub enum CertificateAction {
    /// Write a new key and its certificate, for a further admin or in place of a leaked one
    Issue {
        #[arg(value_enum)]
        role: Holder,
        /// The name that `status` and the audit log show, such as datanode-2
        name: String,
        /// Gets ca.pem, certificate.pem and key.pem. It must not exist
        #[arg(long)]
        dir: PathBuf,
        #[command(flatten)]
        authority: Authority,
    },
    /// Have every node refuse these certificates and their keys, for good
    Revoke {
        /// Each a certificate.pem. Its key is not needed
        #[arg(required = true)]
        certificates: Vec<PathBuf>,
    },
    /// List the revoked certificates, those of users too
    Revoked,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Holder {
    Admin,
    Namenode,
    Datanode,
}

impl CertificateAction {
    async fn run(self, cx: &Context) -> Result<()> {
        match self {
            Self::Issue { role, name, dir, authority } => {
                let role = match role {
                    Holder::Admin => Role::Admin,
                    Holder::Namenode => Role::Namenode,
                    Holder::Datanode => Role::Datanode,
                };
                ensure!((1..=64).contains(&name.len()), "a certificate's name has 1 to 64 bytes");
                ensure!(!dir.exists(), "{dir:?} exists, and is never overwritten; name a new one");
                let authority = CertificateAuthority::open(&authority.dir(cx)?)?;
                authority.issue(role, &name, &TlsFiles::in_dir(&dir))?;
                let role = role.as_str();
                let text = format_args!("Wrote the key of the {role} {name} to {dir:?}");
                cx.out.row(|| json!({ "role": role, "name": name }), text)
            }
            Self::Revoke { certificates } => {
                let client = cx.client().await?;
                for path in certificates {
                    match client.revoke_certificate(&path).await {
                        Ok(done) => print_revoked(cx, &done)?,
                        Err(error) => cx.out.fail(format_args!("{path:?}: {error}")),
                    }
                }
                Ok(())
            }
            Self::Revoked => {
                let all = cx.client().await?.revoked_certificates().await?;
                all.iter().try_for_each(|one| print_revoked(cx, one))
            }
        }
    }
}

fn print_revoked(cx: &Context, certificate: &RevokedCertificate) -> Result<()> {
    let RevokedCertificate { name, key, revoked, .. } = certificate;
    let revoked = time(*revoked).to_string();
    let text = format_args!("{name:20}  revoked {revoked}, key {key:.16}");
    cx.out.row(|| json!({ "name": name, "key": key, "revoked": revoked }), text)
}

#[derive(Args)]
pub struct Authority {
    /// The directory with the cluster's ca-key.pem [default: authority/ beside the config]
    #[arg(long, value_name = "DIR")]
    authority: Option<PathBuf>,
}

impl Authority {
    fn dir(self, cx: &Context) -> Result<PathBuf> {
        self.authority.map_or_else(|| Ok(cx.config_path()?.with_file_name("authority")), Ok)
    }
}

impl Action {
    pub async fn run(self, cx: &Context) -> Result<()> {
        match self {
            Self::Certificate(action) => action.run(cx).await,
            Self::Renew { certificates, days, authority } => {
                let authority = CertificateAuthority::open(&authority.dir(cx)?)?;
                for path in certificates {
                    match authority.renew(&path, days) {
                        Ok(holder) => {
                            let (role, name) = (holder.role.as_str(), holder.name);
                            let text = format_args!(
                                "Renewed {path:?}, of the {role} {name}, for {days} days"
                            );
                            cx.out.row(|| json!({ "role": role, "name": name }), text)?;
                        }
                        Err(error) => cx.out.fail(error),
                    }
                }
                Ok(())
            }
            Self::User(UserAction::Add { name, dir, no_create, create, authority }) => {
                let dir = dir.unwrap_or_else(|| name.clone().into());
                let user = NewUser::new(&name, authority.dir(cx)?, &dir);
                let user = if create || no_create { user.may_create(create) } else { user };
                let config = cx.client().await?.add_user(user).await?;
                let text =
                    format_args!("Added {name}. Hand them {dir:?}; their config is {config:?}");
                cx.out.row(|| json!({ "name": name, "config": config.to_string_lossy() }), text)
            }
            Self::User(UserAction::List) => {
                cx.client().await?.users().await?.iter().try_for_each(|user| print(cx, user))
            }
            Self::User(UserAction::Key { name, revoke: Some(id), .. }) => {
                cx.client().await?.revoke_access_key(&name, &id).await?;
                let json = || json!({ "name": name, "access_key": id });
                cx.out.row(json, format_args!("Revoked the key {id} of {name}"))
            }
            Self::User(UserAction::Key { name, list: true, .. }) => {
                cx.client().await?.access_keys(&name).await?.iter().try_for_each(|key| {
                    let added = time(key.added).to_string();
                    let json = || json!({ "name": name, "access_key": key.id, "added": added });
                    cx.out.row(json, format_args!("{}  added {added}", key.id))
                })
            }
            Self::User(UserAction::Key { name, .. }) => {
                let AccessKey { id, secret, .. } = cx.client().await?.add_access_key(&name).await?;
                let json = || json!({ "name": name, "access_key": id, "secret_key": secret });
                let text =
                    format_args!("export AWS_ACCESS_KEY_ID={id} AWS_SECRET_ACCESS_KEY={secret}");
                cx.out.row(json, text)
            }
            Self::User(UserAction::Revoke { name }) => {
                cx.client().await?.revoke_user(&name).await?;
                cx.out.row(|| json!({ "name": name }), format_args!("Revoked {name}"))
            }
        }
    }
}

fn print(cx: &Context, User { name, may_create, added, revoked, .. }: &User) -> Result<()> {
    let (added, revoked) = (time(*added).to_string(), revoked.map(|at| time(at).to_string()));
    let state = match &revoked {
        Some(at) => format!("revoked {at}"),
        None if *may_create => format!("added {added}"),
        None => format!("added {added}, creates no datasets"),
    };
    let json =
        || json!({ "name": name, "may_create": may_create, "added": added, "revoked": revoked });
    cx.out.row(json, format_args!("{name:16}  {state}"))
}
